"""Compiled host code of the CUDA decoder."""
