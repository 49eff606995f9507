"""Where machine code is kept once it is compiled: in this process, and on disk."""
