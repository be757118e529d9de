"""The views that need a profiler's records. `docs/views.md` defines their figures."""
