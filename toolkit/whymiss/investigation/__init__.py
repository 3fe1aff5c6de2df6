"""Many files of evidence, recognised, read and joined into one report."""
