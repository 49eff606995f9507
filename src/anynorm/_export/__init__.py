"""The C library: the CPU kernels, compiled ahead of time, behind functions that take sizes.

`interface` lists the functions, and `header` declares them. At run time a function checks its
arguments (`entry`), looks up its plan in a table (`plans`), and computes the tiling and the
schedule (`launcher`) before it runs a kernel. `library` compiles all of that for a `target`, and
packs it into an `archive`. `packaging` writes the files for CMake and pkg-config.
"""
