"""The forward and backward kernels, and the loops that they are written in."""
