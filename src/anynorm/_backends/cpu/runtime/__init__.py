"""The generated code around a kernel: the entry from Python, scratch memory and threads."""
