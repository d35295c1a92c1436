"""Dividing a job into tasks that fit the workers."""
