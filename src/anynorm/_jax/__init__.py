"""All that knows JAX. `framework` is the entry, and `primitive` the centre."""
