"""Traces against jobs that were chosen first, and measured afterwards."""
