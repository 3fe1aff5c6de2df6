"""The matplotlib charts."""
