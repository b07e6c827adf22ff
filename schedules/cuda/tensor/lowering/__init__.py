"""A chain and a tiling to a loop program."""
