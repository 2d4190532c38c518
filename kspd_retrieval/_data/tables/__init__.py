"""DATA as a table, as spreadsheets and the field's tools write one."""

from .cells import EXTENSIONS
from .roles import ROLES
from .samples import read_table

__all__ = ["EXTENSIONS", "ROLES", "read_table"]
