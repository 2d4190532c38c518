"""Lists the usual names of a table's columns. Case, spaces, hyphens and underscores are ignored.

Each role has a tuple of groups, and a group is a string of names separated by spaces. An earlier
group takes precedence. If a table has two columns of one group, the user is asked to choose.
"""

import re
from collections.abc import Sequence

PATH = (
    "path",
    "file_name file_path file image_path img_path image_file image_name img_name image_filename "
    "fname relative_path file_paths image img photo picture",
    "image_id img_id id_code",
    "id",
)
LABEL = (
    "label",
    "labels class class_name label_name species breed identity variant",
    "target class_id label_id pid person_id item_id individual_id vehicle_id landmark_id label_group",
)
# These are labels only in a table that has no other label, and no column named `path`.
LABEL_IF_NO_OTHER = ("category category_name", "category_id")
SPLIT = ("split", "evaluation_status subset partition data_set set")
SCENE = ("scene scene_id", "sequence sequence_id seq_id", "encounter encounter_id", "sighting sighting_id")
CAMERA = ("camera camera_id cam cam_id",)

# In the groups for a box, the order matters: left, top, right and bottom.
CORNERS = (
    "x_1 y_1 x_2 y_2",
    "x_min y_min x_max y_max",
    "bbox_x1 bbox_y1 bbox_x2 bbox_y2",
)
# Left, top, width and height.
CORNER_AND_SIZE = ("bbox_x bbox_y bbox_w bbox_h", "bbox_x bbox_y bbox_width bbox_height")


def plain(name: str) -> str:
    """Return the form in which names are compared."""
    return re.sub(r"[\s_-]", "", name.lower())


def among(names: list[str], group: str) -> list[str]:
    """Return those of a table's column names that are in the group."""
    wanted = set(map(plain, group.split()))
    return [name for name in names if plain(name) in wanted]


def in_any_group(names: list[str], groups: Sequence[str]) -> list[str]:
    return among(names, " ".join(groups))


def in_first_group(names: list[str], groups: Sequence[str]) -> list[str]:
    """Return the column names that are in the earliest group to contain any of them."""
    for group in groups:
        if found := among(names, group):
            return found
    return []
