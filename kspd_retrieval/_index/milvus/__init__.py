"""The store that is a Milvus collection, which many processes on many machines share."""

from .store import MilvusStore

__all__ = ["MilvusStore"]
