"""What a sweep measured, and what that shows."""
