"""Read torch's traces and recompile messages into plain data."""
