"""The usual names of a table's columns. Case, spaces, hyphens and underscores are ignored.

A group is a string of names. Where a role has several groups, an earlier one takes precedence.
"""

import re
from collections.abc import Sequence

OWN = ("path", "label", "split", "id")
PATH = (
    "path",
    "file_name file_path file image_path img_path image_file image_name img_name image_filename "
    "fname relative_path file_paths image img photo picture",
    "image_id img_id id_code",
    "id",
)
LABEL = (
    "label",
    "labels class class_name label_name species breed identity individual variant",
    "target class_id label_id pid person_id item_id individual_id vehicle_id landmark_id label_group",
)
# These are labels only in a table that has no other label, and no column named `path`.
LABEL_IF_NO_OTHER = ("category category_name", "category_id")
SPLIT = ("split", "evaluation_status subset partition data_set set")
SCENE = ("scene scene_id", "sequence sequence_id seq_id", "encounter encounter_id", "sighting sighting_id")
CAMERA = ("camera camera_id cam cam_id",)
CORNERS = (
    "x_1 y_1 x_2 y_2",
    "x_0 y_0 x_1 y_1",
    "x_min y_min x_max y_max",
    "xtl ytl xbr ybr",
    "bbox_x1 bbox_y1 bbox_x2 bbox_y2",
    "bbox_x_min bbox_y_min bbox_x_max bbox_y_max",
    "left top right bottom",
)
CORNER_AND_SIZE = (
    "bbox_x bbox_y bbox_w bbox_h",
    "bbox_x bbox_y bbox_width bbox_height",
    "x y w h",
    "x y width height",
    "x_min y_min w h",
    "x_min y_min width height",
    "left top width height",
    "bbox",
)


def plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def in_any_group(names: Sequence[str], groups: Sequence[str]) -> list[str]:
    """Return the column names that are in the groups, those of an earlier group first."""
    wanted = [set(map(plain, group.split())) for group in groups]
    return [name for group in wanted for name in names if plain(name) in group]


def in_first_group(names: Sequence[str], groups: Sequence[str]) -> list[str]:
    """Return the column names that are in the earliest group to contain any of them."""
    return next(filter(None, (in_any_group(names, [group]) for group in groups)), [])
