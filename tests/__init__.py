"""The test suite. It imports `benchmarks` and `examples`, and neither of them imports it."""
