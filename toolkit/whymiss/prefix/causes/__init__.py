"""Finds why each prompt token missed the cache. `diagnosis` is the entry point."""
