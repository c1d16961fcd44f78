"""The full host on Inngest. Every message is repeated by a relay until its instance has acknowledged it."""
