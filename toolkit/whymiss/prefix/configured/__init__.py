"""A `Server` put together from what a real one reported."""
