"""Record a script or a module, alone or as the ranks of a torchrun job."""
