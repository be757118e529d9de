"""HTTP: one thin router for each resource."""
