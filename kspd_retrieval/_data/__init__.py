"""From files on disk to batches of pixels."""

from .batches import Batch, BatchSource, PixelSource, View
from .folder import COPIES
from .images import MAX_PIXELS, ImageSource, has_more_pixels, read_image, thumbnail, why_unreadable
from .preprocessing import Preprocessing
from .protocols import PROTOCOLS, Splits, gallery_of, hold_out, split_by_protocol, warn_if_disjoint
from .sample import Dataset, Sample, as_label, classes_of, labelled
from .sampler import balanced_batches
from .sources import read_data
from .threads import in_background

__all__ = [
    "COPIES",
    "MAX_PIXELS",
    "PROTOCOLS",
    "Batch",
    "BatchSource",
    "Dataset",
    "ImageSource",
    "PixelSource",
    "Preprocessing",
    "Sample",
    "Splits",
    "View",
    "as_label",
    "balanced_batches",
    "classes_of",
    "gallery_of",
    "has_more_pixels",
    "hold_out",
    "in_background",
    "labelled",
    "read_data",
    "read_image",
    "split_by_protocol",
    "thumbnail",
    "warn_if_disjoint",
    "why_unreadable",
]
