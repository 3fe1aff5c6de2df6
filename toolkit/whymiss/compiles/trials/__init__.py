"""Choose fixes to try, and report the results of trying them."""
