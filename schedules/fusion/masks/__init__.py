"""Spreads each mask over the stages whose work it makes needless."""
