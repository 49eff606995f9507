"""The row sweep, for a reduced innermost loop. `sweep.py` has the loops, and uses the rest."""
