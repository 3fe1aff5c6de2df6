"""Lining a prompt up with an earlier one, to tell the text that repeats from what is new."""
