"""What a vLLM server leaves behind: logs, cache folders, KV events and metrics."""
