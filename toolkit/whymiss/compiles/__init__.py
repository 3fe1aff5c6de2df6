"""What torch.compile did, as plain data. Nothing here imports torch."""
