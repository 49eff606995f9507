"""The C library: the CPU kernels, compiled ahead of time, behind functions that take sizes.

A function (`interface`, `header`) checks its arguments (`entry`), looks up the planner's answer
(`plans`), and takes the cuts and the schedule (`launcher`, `numbers`) before it runs a kernel.
`library` compiles all that for a `target`, and packs it into an `archive`.
"""
