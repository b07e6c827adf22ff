"""The hardware model of a GPU."""
