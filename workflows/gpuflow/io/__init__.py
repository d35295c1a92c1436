"""Readers of frame stacks, and the result store."""
