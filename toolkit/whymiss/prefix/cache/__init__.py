"""Simulates vLLM's prefix cache: block keys, the block pool and the scheduler."""
