"""Reading request logs in the forms that people have them."""
