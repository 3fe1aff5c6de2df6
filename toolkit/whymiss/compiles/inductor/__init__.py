"""An Inductor cache folder: its entries, and how their keys differ from a run's."""
