"""Reads skinned models from glTF files."""
