"""What `replay` and `generate` return."""
