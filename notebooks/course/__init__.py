"""What the lessons need besides whymiss: pictures, scratch folders and checkers.

It uses only whymiss's public names. Keep this folder beside the notebooks.
"""

from course.scratch import commit, empty_folder, write_module
from course.settings import (
    hide_dynamo_warnings,
    use_plain_tables,
    use_private_compile_cache,
    use_scalar_kernels,
)
from course.verdicts import say

__all__ = [
    "commit",
    "empty_folder",
    "hide_dynamo_warnings",
    "say",
    "use_plain_tables",
    "use_private_compile_cache",
    "use_scalar_kernels",
    "write_module",
]
