"""Converted modules and models."""
