"""Judging runs that already happened, as far as their files can bear. Imports no torch."""
