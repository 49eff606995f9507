"""Symbolic sizes, which let one checked and planned call serve arrays of any size.

`sizes` has the integers that the checks and the planner run on. `routine` writes the Python
function that reads them from a call's arguments, and runs the call. `source` makes its text
readable. All need the standard library only.
"""
