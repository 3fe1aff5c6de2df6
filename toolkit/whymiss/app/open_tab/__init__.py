"""The workbench's "Open a file" tab: from any file to its result, and from that to a report."""
