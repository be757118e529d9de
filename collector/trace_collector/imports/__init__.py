"""Turns a profiler's file into streams of a run."""
