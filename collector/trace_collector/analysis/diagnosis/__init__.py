"""Says why a job is slow, stuck or dead. `docs/diagnosis.md` gives the rules and their reasons."""
