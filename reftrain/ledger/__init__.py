"""Expected bytes, from the settings alone. Imports no torch, and nothing of the trainer."""
