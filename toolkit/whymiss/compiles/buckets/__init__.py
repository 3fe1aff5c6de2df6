"""Choose the sizes to pad to, for the least padding within a number of graphs."""
