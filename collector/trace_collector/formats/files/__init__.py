"""Reads the files that profilers write, in pieces, and mends what their writers got wrong."""
