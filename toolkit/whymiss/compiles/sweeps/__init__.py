"""Hold, explain and draw the measurements of a sweep."""
