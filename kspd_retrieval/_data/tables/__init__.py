"""Reads DATA that is a table, in the forms that spreadsheets and the field's tools write.

`cells` parses the file, `roles` decides what each column means, `locating` finds the image files,
and `samples` puts these together.
"""

from .cells import EXTENSIONS
from .roles import ROLES
from .samples import read_table

__all__ = ["EXTENSIONS", "ROLES", "read_table"]
