"""The names that tables give their columns. Case, spaces and underscores do not count.

A role has several groups of names. An earlier group wins, and two columns of one group are a question for the user.
"""

import re

PATH = (
    "path",
    "file_name file_path file image_path img_path image_file image_name img_name image_filename fname relative_path "
    "file_paths image img photo picture",
    "image_id img_id id_code",
    "id",
)
LABEL = (
    "label",
    "labels class class_name label_name species breed identity variant",
    "target class_id label_id pid person_id item_id individual_id vehicle_id landmark_id label_group",
)
# In a table with a column `path`, these have always been plain columns.
LABEL_IF_NO_OTHER = ("category category_name", "category_id")
SPLIT = ("split", "evaluation_status subset partition data_set set")
CAMERA = ("camera camera_id cam cam_id",)

# Left, top, right and bottom.
CORNERS = (
    "x_1 y_1 x_2 y_2",
    "x_min y_min x_max y_max",
    "bbox_x1 bbox_y1 bbox_x2 bbox_y2",
)
CORNER_AND_SIZE = ("bbox_x bbox_y bbox_w bbox_h", "bbox_x bbox_y bbox_width bbox_height")


def plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def among(names: list[str], group: str) -> list[str]:
    """Those of a table's column names that are in the group."""
    wanted = set(map(plain, group.split()))
    return [name for name in names if plain(name) in wanted]
