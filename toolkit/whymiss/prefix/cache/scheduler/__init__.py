"""Simulates vLLM's scheduler on a modelled clock, over a pool that KV cache groups share."""
