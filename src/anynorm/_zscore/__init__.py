"""SciPy's z-score, on the kernels of `standardize`.

`function` checks the arguments. An array is then taken in pieces: those that `blocks` cuts, or
Dask's chunks in `lazy`. Either way, `summary` reduces each piece, merges the results, and applies
them to each piece.
"""
