"""The sections and charts of a replay's report."""
