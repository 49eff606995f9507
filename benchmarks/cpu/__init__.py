"""The speed and accuracy of single calls on the CPU."""
