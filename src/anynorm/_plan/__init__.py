"""From a call's arguments to its loops, using only integers and the standard library.

`norms` defines what each function reduces. `problem` validates a `Request` and describes each of
its passes as a `Job`. `planner` turns a job into the `Plan` that a back end runs.
"""
