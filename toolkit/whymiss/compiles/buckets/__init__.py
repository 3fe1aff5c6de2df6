"""Choosing the sizes to pad to: the least padding within a number of graphs."""
