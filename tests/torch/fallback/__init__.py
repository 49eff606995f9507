"""Calls that run as stock operators."""
