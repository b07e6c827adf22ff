"""From a loop program to machine code for a GPU."""
