"""Why each token missed. docs/prefix-cache.md describes the ladder that these modules climb."""
