"""Loop nests, and what every target needs to know about one."""
