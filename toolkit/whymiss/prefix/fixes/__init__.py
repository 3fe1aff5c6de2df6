"""Applies fixes to a log, and measures what each would gain by replaying the log with it."""
