"""From the arguments of a public function to a back end, or to the fallback.

`entry` is where a call arrives, and tries the routines in the `cache`. On a miss, `request` reads
the arguments, and a `binding` writes a new routine: its `guard`, and then the passes of a `call`.
docs/contributing/architecture.md follows one call through these files.
"""
