"""Reads vLLM's start-up log: `reader` turns lines into the `model`, and `causes` explains it."""
