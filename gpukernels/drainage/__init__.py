"""Drainage of DEMs."""
