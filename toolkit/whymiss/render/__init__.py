"""A `Report` in each medium. A renderer knows sections, and no kind of result."""
