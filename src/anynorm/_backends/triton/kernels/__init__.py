"""The kernels: Python functions that are traced into Triton source."""
