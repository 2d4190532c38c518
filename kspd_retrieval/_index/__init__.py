"""An index of embedded images: building it, changing it, searching it and naming queries.

`index.py` has the class that users call. It works through three abstract classes:

- A `Store` is the place that keeps an index. `folder/` and `milvus/` each implement one.
- A `Catalogue` is a store's list of images with their vectors, for finding and changing them.
- A `Gallery` is the set of images that a query may match, for searching them.

The other modules use only these three classes, so they work with either store.

In this package, DATA means the argument of that name in the commands: a folder, a table, a dataset
or a `.npz` file of embeddings. To name a query means to choose its class.
"""

from .answering import Answering, Request
from .assessment import Assessment, assess, reliability
from .catalogue import Catalogue, Item
from .copies import Copy
from .describing import describe
from .filters import Filter, parse_where
from .folder import FolderStore, stored_images
from .index import Index, store_of
from .listing import Listing
from .queries import Box, crops, parse_box
from .results import Candidate, Match, Result
from .store import Store
from .stores import open_store

__all__ = [
    "Answering",
    "Assessment",
    "Box",
    "Candidate",
    "Catalogue",
    "Copy",
    "Filter",
    "FolderStore",
    "Index",
    "Item",
    "Listing",
    "Match",
    "Request",
    "Result",
    "Store",
    "assess",
    "crops",
    "describe",
    "open_store",
    "parse_box",
    "parse_where",
    "reliability",
    "store_of",
    "stored_images",
]
