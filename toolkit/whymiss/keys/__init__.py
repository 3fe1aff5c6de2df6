"""Explains compile-cache keys of vLLM's design: their factors, folders and audits."""
