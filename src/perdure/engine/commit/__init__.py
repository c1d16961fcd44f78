"""Commits: what can be asked of an instance, one batch of such requests, and how threads share batches."""
