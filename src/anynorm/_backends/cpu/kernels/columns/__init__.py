"""The column sweep, for a kept innermost loop. `sweep.py` has the loops, and uses the rest."""
