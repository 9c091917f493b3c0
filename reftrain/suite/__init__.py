"""Which runs the suite makes, and which checks judge them. Imports no torch outside the ranks."""
