"""Reads DATA that is a table, in the forms that spreadsheets and the field's tools write.

`cells` parses the file, `roles` decides what each column means, `locating` finds the image files,
and `samples` puts these together.
"""

from .cells import EXTENSIONS, UnclearError, names_an_image, read_cells
from .classes import FORMER, read_classes, write_classes
from .damage import is_number, require_no_twins, vouched_for
from .locating import Locator
from .roles import ROLES
from .samples import read_table
from .writing import write_table

__all__ = [
    "EXTENSIONS",
    "FORMER",
    "ROLES",
    "Locator",
    "UnclearError",
    "is_number",
    "names_an_image",
    "read_cells",
    "read_classes",
    "read_table",
    "require_no_twins",
    "vouched_for",
    "write_classes",
    "write_table",
]
