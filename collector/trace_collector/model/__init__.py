"""What a trace is, whatever it came from: Arrow tables and the arithmetic on them."""
