"""From a user's formula to its forward and backward programs, for any framework."""
