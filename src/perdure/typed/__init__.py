"""Charts written in typed Python. They compile to the XState format, with their functions bound by name."""
