"""The store that keeps an index in a folder.

- The catalogue is an SQLite file. It contains every item and vector, and is the source of truth.
- The snapshot is a FAISS index of the vectors as they were at one moment. See `snapshot.py`.
- The mirror repeats a large snapshot's rows in files that are quick to read. See `mirror.py`.
- The folder also contains the model, and the images that were added with `Index.add_image`.
"""

from .store import FolderStore, stored_images

__all__ = ["FolderStore", "stored_images"]
