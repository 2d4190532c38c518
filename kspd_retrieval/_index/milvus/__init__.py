"""The store that keeps an index in a Milvus collection, which many machines can share.

`schema.py` defines the collection's entities, `client.py` makes the calls, and `store.py` joins the two.
"""

from .store import MilvusStore

__all__ = ["MilvusStore"]
