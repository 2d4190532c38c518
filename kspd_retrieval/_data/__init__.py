"""Reads labelled images from disk, and turns them into batches of pixels.

DATA is the argument by which a command is given images: a folder, a table, a benchmark in its
official layout, or a dataset in Python. Every kind is read into a `Dataset` of `Sample`s.
"""

from .augmentation import Augmentation, Transform
from .batches import Batch, BatchSource, PixelSource, View, announce_views, views_of
from .cutting import cut_out, has_plain_background
from .doubts import (
    are_real_classes,
    copies_among,
    copies_note,
    fit_to_measure,
    require_real_classes,
    require_several_classes,
    why_no_classes,
    without_copies,
    without_false_classes,
)
from .exported import EMBEDDINGS, classes_in_export, export_around, write_export
from .holding_out import deal_folds, hold_out
from .images import (
    MAX_PIXELS,
    ImageSource,
    Region,
    TooManyPixelsError,
    read_image,
    read_in_frame,
    shape_of,
    suffix_of,
    thumbnail,
    why_unreadable,
)
from .input_size import model_for, size_for
from .preprocessing import Preprocessing
from .protocols import (
    PROTOCOLS,
    Splits,
    has_roles,
    queries_and_gallery_of,
    split_by_protocol,
    warn_if_disjoint,
)
from .python_data import cache_folder, cached_file
from .sample import ClassTable, Dataset, Sample, as_label, as_text, classes_of, labelled, require_printable
from .sampler import balanced_batches
from .scenes import (
    Scenes,
    describe_scenes,
    find_scenes,
    in_scenes,
    numbered,
    scene_in,
    scene_numbers,
    scenes_of_queries,
    share_scenes,
    stated_scenes,
)
from .sources import Data, DataSource, as_data, list_data, only_split, part_of, read_data
from .synthetic import (
    FEW_IMAGES,
    MOST_CLASSES_VIEWED,
    Picture,
    Stage,
    Synthetic,
    ViewCount,
    are_a_catalogue,
    is_catalogue,
    views_to_fit,
)
from .tables import FORMER, is_number, read_classes, require_no_twins, vouched_for, write_table
from .threads import in_background
from .walking import COPIES

__all__ = [
    "COPIES",
    "EMBEDDINGS",
    "FEW_IMAGES",
    "FORMER",
    "MAX_PIXELS",
    "MOST_CLASSES_VIEWED",
    "PROTOCOLS",
    "Augmentation",
    "Batch",
    "BatchSource",
    "ClassTable",
    "Data",
    "DataSource",
    "Dataset",
    "ImageSource",
    "Picture",
    "PixelSource",
    "Preprocessing",
    "Region",
    "Sample",
    "Scenes",
    "Splits",
    "Stage",
    "Synthetic",
    "TooManyPixelsError",
    "Transform",
    "View",
    "ViewCount",
    "announce_views",
    "are_a_catalogue",
    "are_real_classes",
    "as_data",
    "as_label",
    "as_text",
    "balanced_batches",
    "cache_folder",
    "cached_file",
    "classes_in_export",
    "classes_of",
    "copies_among",
    "copies_note",
    "cut_out",
    "deal_folds",
    "describe_scenes",
    "export_around",
    "find_scenes",
    "fit_to_measure",
    "has_plain_background",
    "has_roles",
    "hold_out",
    "in_background",
    "in_scenes",
    "is_catalogue",
    "is_number",
    "labelled",
    "list_data",
    "model_for",
    "numbered",
    "only_split",
    "part_of",
    "queries_and_gallery_of",
    "read_classes",
    "read_data",
    "read_image",
    "read_in_frame",
    "require_no_twins",
    "require_printable",
    "require_real_classes",
    "require_several_classes",
    "scene_in",
    "scene_numbers",
    "scenes_of_queries",
    "shape_of",
    "share_scenes",
    "size_for",
    "split_by_protocol",
    "stated_scenes",
    "suffix_of",
    "thumbnail",
    "views_of",
    "views_to_fit",
    "vouched_for",
    "warn_if_disjoint",
    "why_no_classes",
    "why_unreadable",
    "without_copies",
    "without_false_classes",
    "write_export",
    "write_table",
]
