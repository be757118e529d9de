"""The collector. Its public surface is its command line and its HTTP API."""
