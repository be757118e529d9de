"""Reads the folder that Ascend's profiler writes for a worker, with whichever files it has."""
