"""What the lessons need besides whymiss: scratch folders, tables and checkers.

It uses only whymiss's public names. Keep this folder beside the notebooks.
"""

from course.scratch import commit, empty_folder, write_module
from course.settings import use_plain_tables, use_scalar_kernels

__all__ = [
    "commit",
    "empty_folder",
    "use_plain_tables",
    "use_scalar_kernels",
    "write_module",
]
