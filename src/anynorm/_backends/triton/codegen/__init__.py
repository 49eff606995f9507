"""The tracer that kernels are written with, and the Triton source that it gives."""
