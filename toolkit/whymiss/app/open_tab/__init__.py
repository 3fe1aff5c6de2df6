"""Build the "Open a file" tab, which shows the result for any file and exports it."""
