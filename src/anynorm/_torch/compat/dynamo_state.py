"""Compiling for a while, without an effect on what the user has compiled or will compile."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .lookup import find

COMPILED_CALL = "_compiled_call_impl"  # The attribute that `Module.compile` sets.


def separate_cache_options() -> dict[str, Any]:
    """The options of `torch.compile` under which its graphs count against no other call's limit."""
    has_option = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if has_option else {}


def captures_scalars() -> bool:
    """Whether Dynamo's present trace goes on past `int(tensor)`, as with `fullgraph=True`."""
    context = find("torch._guards:TracingContext.try_get")
    shapes = getattr(getattr(context and context(), "fake_mode", None), "shape_env", None)
    return bool(getattr(shapes, "allow_scalar_outputs", True))


@contextmanager
def separate_dynamo_state() -> Iterator[None]:
    """Afterwards Dynamo forgets the sizes that it saw inside, and the functions new to it there."""
    codes = find("torch._dynamo.convert_frame:input_codes")
    reset_code = find("torch._C._dynamo.eval_frame:reset_code")
    profiles = find("torch._dynamo.pgo")
    known = len(getattr(codes, "seen", ()))  # They are listed in the order of their arrival.
    sizes = getattr(profiles, "_CODE_STATE", None)
    try:
        if profiles is not None:
            profiles._CODE_STATE = None
        yield
    finally:
        if profiles is not None:
            profiles._CODE_STATE = sizes
        if codes is not None and reset_code is not None:
            new = [reference() for reference in codes.seen[known:]]
            del codes.seen[known:]
            for code in filter(None, new):
                reset_code(code)
                codes.seen_ids.discard(id(code))
