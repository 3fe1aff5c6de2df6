"""Read an Inductor cache folder, and compare its keys with a run's."""
