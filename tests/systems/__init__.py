"""Other operating systems, processors and OpenMP runtimes."""
