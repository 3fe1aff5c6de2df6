"""Reads request logs in the forms that people have them."""
