"""Reading instances: lists, counts and results."""
