"""The front door of the workbench: from any file to its result, and from that to a report."""
