"""Find why each compile happened, what it cost, and what to do about it.

`attribution` assigns each compile to a `Change`, using `recompiles` for failed guards and
`disk_misses` for cache keys. `explain` groups those into findings, and `rules` words each one.
"""
