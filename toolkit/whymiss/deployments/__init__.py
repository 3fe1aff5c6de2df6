"""Reads what a vLLM server leaves behind: start-up logs, KV events and metrics."""
