"""The tuning log: its lines, its file, and the best choices in it."""
