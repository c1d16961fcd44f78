"""Reading instances: lists and results."""
