"""Files, folders and tables as rows."""
