"""vLLM's start-up log: `reader` turns its lines into the `model`, and `causes` explains that."""
