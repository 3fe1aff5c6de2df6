"""Turns API calls into the requests that vLLM would serve: converts, renders and tokenizes them."""
