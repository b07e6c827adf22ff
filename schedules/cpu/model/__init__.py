"""The hardware model of a CPU."""
