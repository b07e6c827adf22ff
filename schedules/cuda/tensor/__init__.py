"""Kernels on tensor cores: lone contractions, and chains of them."""
