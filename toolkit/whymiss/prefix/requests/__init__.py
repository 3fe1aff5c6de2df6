"""Requests as plain data, and the tokenizers and chat templates that turn text into ids."""
