"""Derives the records behind the profiler views. `docs/views.md` defines their numbers."""
