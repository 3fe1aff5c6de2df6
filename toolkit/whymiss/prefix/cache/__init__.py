"""vLLM's prefix cache: its keys, its pool of blocks, and a log served from them."""
