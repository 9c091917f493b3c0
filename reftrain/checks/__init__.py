"""Records in, verdicts out. Imports no torch."""
