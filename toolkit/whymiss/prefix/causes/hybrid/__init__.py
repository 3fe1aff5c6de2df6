"""What only models with windows or recurrent state can miss."""
