"""The store that is a folder: a catalogue in SQLite, and a FAISS snapshot of its vectors."""

from .store import FolderStore, stored_images

__all__ = ["FolderStore", "stored_images"]
