"""Reverse mode at three scales: a graph, one stage, and one expression."""
