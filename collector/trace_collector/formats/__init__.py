"""Bytes to the model and back."""
