"""Holds requests as plain data, and turns their text into ids with a tokenizer and a template."""
