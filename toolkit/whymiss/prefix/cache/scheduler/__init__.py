"""vLLM's scheduler on a modelled clock, over a pool that several groups of layers share."""
