"""One reader for each format. Each makes a recording of a file."""
