"""An index of embedded images. `Index` joins a model, a store and recognition, and its callers use nothing else.

Start with `index.py`. A query goes on to `search.py` and `naming.py`, and an add to `sync.py`. They know a store only
by the interface in `store.py`, which `folder/` and `milvus/` implement.

In this package, DATA means the argument of that name in the commands: a folder, a table, a dataset or a `.npz` file
of embeddings. To name a query means to choose its class.
"""

from .browsing import BrowsableIndex
from .classes import as_class_table
from .evaluation import Assessment
from .history import MADE
from .index import Index, dataset_of_index
from .listing import vectors_in
from .records import Record, checked_label, parse_where
from .results import Candidate, Match, Result, Sighting
from .search import Box, Embedding, ModelChangedError, parse_box, regions
from .teaching import NoSuchImageError

__all__ = [
    "MADE",
    "Assessment",
    "Box",
    "BrowsableIndex",
    "Candidate",
    "Embedding",
    "Index",
    "Match",
    "ModelChangedError",
    "NoSuchImageError",
    "Record",
    "Result",
    "Sighting",
    "as_class_table",
    "checked_label",
    "dataset_of_index",
    "parse_box",
    "parse_where",
    "regions",
    "vectors_in",
]
