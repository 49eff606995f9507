"""Padding masks for the norms of a converted model."""
