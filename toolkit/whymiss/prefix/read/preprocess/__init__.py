"""Exchanges as the requests that vLLM would serve: its conversions, the template, tokens."""
