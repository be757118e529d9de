"""Plants faults in real gloo jobs, and checks the diagnosis against what was planted."""
