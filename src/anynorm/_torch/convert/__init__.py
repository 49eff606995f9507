"""Giving a model's norms classes that run the kernels."""
