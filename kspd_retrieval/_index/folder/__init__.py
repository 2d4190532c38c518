"""The store that keeps an index in a folder.

An SQLite database has every record and vector, and is the source of truth. The snapshot is a FAISS index of them as
they were at one moment, and the searcher corrects it for what has changed since.
"""

from .store import FolderStore

__all__ = ["FolderStore"]
