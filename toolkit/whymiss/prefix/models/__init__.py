"""What a Hugging Face config says about a model's cache."""
