"""Finds the parts of a program that run on tensor cores."""
