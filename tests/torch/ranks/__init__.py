"""Statistics across the ranks of a process group."""
