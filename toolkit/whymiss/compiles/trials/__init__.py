"""Fixes that were tried: which to try, what each run gave, and the verdict."""
