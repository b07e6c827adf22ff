"""From TE to a validated program."""
