"""The block tree: its layout, its still picture and its canvas."""
