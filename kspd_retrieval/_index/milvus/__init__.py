"""The store that keeps an index in a Milvus collection, which many machines can share.

Start with `layout.py`, which defines the records. `collection.py` makes the calls to Milvus.
"""

from .store import MilvusStore

__all__ = ["MilvusStore"]
