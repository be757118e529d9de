"""Questions about a run: the model in, typed results out."""
