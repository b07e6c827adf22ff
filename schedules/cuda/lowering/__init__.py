"""From a config to a loop program for a GPU."""
