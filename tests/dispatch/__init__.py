"""The way from a call to its kernels: the cache, `prepare` and `explain`."""
