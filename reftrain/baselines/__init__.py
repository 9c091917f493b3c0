"""Stored figures that watch for drift. Paired runs are the gate. Imports no torch."""
