"""Norms whose reduced axes continue on the other ranks of a process group."""
