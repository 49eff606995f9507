"""Every private name of PyTorch that this package uses. No file outside may name one.

PyTorch may drop any of them. Nearly all are looked up with `require`, and share one switch: if any
is missing, calls take stock operators, and warn once. `backward`, `moments`, `prepare` and norms
across ranks, which have no fallback, raise an error that names it.

A name is looked up with `find`, and has a substitute of its own, only if a supported version lacks
it, or if the fallback itself needs its answer.
"""

# ruff: noqa: F403 (the files are one namespace, divided by subject)
from .autograd import *
from .compiler import *
from .dynamo_state import *
from .lookup import *
from .modules import *
from .tensors import *
from .tracing import *
