"""The custom operators that stand for the kernels in a compiled graph."""
