"""Compares two runs, ranks or ranges of steps."""
