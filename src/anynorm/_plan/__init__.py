"""From arguments to loops, on integers and the standard library alone.

`norms` defines what each function reduces, `problem` checks one call and states it as a `Job`,
and `planner` turns a job into the `Plan` that a back end runs.
"""
