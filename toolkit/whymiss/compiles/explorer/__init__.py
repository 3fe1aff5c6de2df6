"""Link each line of source to what a compile made of it, for the explorer and for `lines`."""
