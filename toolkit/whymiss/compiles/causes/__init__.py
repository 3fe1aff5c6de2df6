"""Why each compile happened: what changed, what that cost, and what to do about it."""
