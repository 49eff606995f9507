"""The norm functions on JAX arrays, as JAX is by default: without float64."""
