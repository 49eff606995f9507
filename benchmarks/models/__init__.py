"""Whole models, and the model libraries' norm classes."""
