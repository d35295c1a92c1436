"""Painting line art from a painted key."""
