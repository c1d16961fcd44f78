"""Exploring every way that a chart can go. `model` says what can happen next, and `search` tries it all."""
