"""The custom operators that stand for the kernels in a compiled graph.

They write to no argument, so running statistics and `out` are written by stock operators after
them. Their `recipe` is text, which means the same in the process that reads a compile cache.

A second pair has the counts as a further result, which would slow the first. A third works across
ranks, and is declared to have an effect, or a compiler might drop or reorder its collectives, and
do so differently on a rank with other sizes.
"""

import json
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op, with_effects
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._frameworks import Arrays
from .._frameworks.torch import fallback, guards, meta
from .._frameworks.torch import tensors as tensors
from .._frameworks.torch.decomposition import update_running
from .._plan import norms
from .._plan.operands import DIFFERENTIABLE, RUNNING, STATISTICS, argument
from .._plan.problem import Settings
from .._plan.programs import Program
from .._plan.spec import TensorSpec
from .call import Call, find_call
from .checked import Checked, Choices, describe

ORDINARY = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)

_KIND: Any = tensors
_READ = (*DIFFERENTIABLE, "mask")
_OPERANDS = (*_READ, *STATISTICS)
_RESULTS = ("y", "sum", *STATISTICS, "count")
_SCHEMA = "str recipe, Tensor x, " + ", ".join(f"Tensor? {name}" for name in _OPERANDS[1:])
_BACKWARD = f"(Tensor dy, Tensor? dsum, Tensor? count, bool[] wanted, {_SCHEMA}) -> Tensor[]"


def hindrance(arrays: Arrays, backend: str | None) -> str | None:
    """Why these tensors cannot take the operators."""
    for name, tensor in arrays.items():
        if type(tensor) not in ORDINARY:
            return f"{argument(name)} is a {type(tensor).__name__}"
    return guards.transformation() or guards.missing_backend(arrays["x"].device, backend)


def run(call: Checked, arrays: Arrays, momentum: Any) -> Arrays:
    momentum = fallback.check_writes(call, arrays, momentum)
    operands = [arrays.get(name) for name in _READ]
    constants = RUNNING if call.problem.frozen else STATISTICS
    operands += [arrays[name].detach() if name in arrays else None for name in constants]
    out = arrays.get("y")
    forward, _ = _SPREAD if call.group is not None else _COUNTED if call.counted else _PLAIN
    arrays |= zip(_RESULTS, forward(_recipe(call), *operands), strict=False)
    if call.group is not None:
        _exempt_from_checkpointing()
    if call.problem.running:
        update_running(call.problem, arrays, momentum)
    if out is not None:
        arrays["y"] = out.copy_(arrays["y"])
    return arrays


def _exempt_from_checkpointing() -> None:
    """AOTAutograd cannot repeat an effect in backward. Untagged, its results are saved instead."""
    if tracing := get_proxy_mode():
        for node in tracing.tracer.graph.find_nodes(op="call_function", target=with_effects)[-1:]:
            node.meta.pop("recompute", None)


def _forward(recipe: str, *operands: Any) -> Any:
    call, arrays = _real_call(recipe, operands)
    call.forward(arrays, 0.0)
    arrays.setdefault("sum", operands[0].new_empty(0))
    return tuple(arrays[name] for name in _RESULTS if name in arrays)


def _backward(dy: Tensor, dsum: Any, count: Any, wanted: Any, recipe: str, *operands: Any) -> Any:
    call, arrays = _real_call(recipe, operands)
    arrays = {name: arrays[name] for name in _READ if name in arrays}
    arrays |= {"mean": operands[-2], "var": operands[-1], "dy": dy}
    if call.counted:
        arrays["count"] = count
    if dsum is not None:
        arrays["dsum"] = dsum
    guards.check_allocated(arrays)
    return list(call.differentiator(arrays, _names(wanted))(arrays).values())


def _forward_outline(recipe: str, *operands: Any) -> Any:
    call, x = meta.check(*_arguments(recipe, operands)), operands[0]
    problem, norm = call.problem, call.problem.norm
    total = _empty(x, problem.y.like(problem.sum_dtype)) if call.return_sum else x.new_empty(0)
    sizes = [
        x.shape[axis] if norm.groups is None or axis == 0 else norm.groups for axis in norm.kept
    ]
    mean, var = (x.new_empty(sizes, dtype=torch.float64) for _ in STATISTICS)
    counts = [torch.empty_like(mean)] if call.counted else []
    return _empty(x, problem.y), total, mean, var, *counts


def _backward_outline(dy: Tensor, dsum: Any, count: Any, wanted: Any, *arguments: Any) -> Any:
    recipe, *operands = arguments
    settings, choices, arrays = _arguments(recipe, operands)
    names = _names(wanted)
    fresh = meta.check(settings, choices, arrays).problem.backward({}, names).fresh
    return [_empty(arrays[name], fresh["d" + name]) for name in names]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.recipe, *operands = inputs
    _, total, mean, var, *counts = output
    saved = dict(zip(_OPERANDS, (*operands[:-2], mean, var), strict=True))
    settings, choices = _parsed(ctx.recipe)
    summands = saved["x"], saved["pre_add"]
    ctx.has_sum, ctx.sources = choices.return_sum, {name: name for name in DIFFERENTIABLE}
    if choices.return_sum and saved["pre_add"] is not None:
        saved["x"], saved["pre_add"], ctx.sources["pre_add"] = total, None, "x"
    is_spread = choices.process_group is not None
    _, ctx.operator = _SPREAD if is_spread else _COUNTED if counts else _PLAIN
    # Across ranks, backward must run even if only the residual has a gradient here.
    if settings.activation is None and saved["mask"] is None and not is_spread:
        saved["residual"], ctx.sources["residual"] = None, "dy"
    ctx.save_for_backward(counts[0] if counts else None, *saved.values())
    ctx.has_sum &= any(tensor is not None and tensor.requires_grad for tensor in summands)
    ctx.mark_non_differentiable(mean, var, *counts, *([] if ctx.has_sum else [total]))


def _differentiate(ctx: Any, dy: Tensor, dsum: Tensor, *_: Any) -> Any:
    needs = zip(DIFFERENTIABLE, ctx.needs_input_grad[1:], strict=False)
    sources = {name: ctx.sources[name] for name, needed in needs if needed}
    wanted = [name in sources.values() for name in DIFFERENTIABLE]
    found = {"dy": dy}
    if any(wanted):
        count, *saved = ctx.saved_tensors
        dsum_or_none = dsum if ctx.has_sum else None
        gradients = ctx.operator(dy, dsum_or_none, count, wanted, ctx.recipe, *saved)
        found |= zip(_names(wanted), gradients, strict=True)
    # Autograd fits a shared gradient to each operand's shape and dtype.
    return None, *(found[sources[name]] if name in sources else None for name in _OPERANDS)


def _define(suffix: str, results: int, ordered: bool = False) -> tuple[Any, Any]:
    schema = f"({_SCHEMA}) -> ({', '.join(['Tensor'] * results)})"
    define = partial(torch.library.custom_op, mutates_args=())
    forward: Any = define(f"anynorm::forward{suffix}", _forward, schema=schema)
    backward: Any = define(f"anynorm::backward{suffix}", _backward, schema=_BACKWARD)
    forward.register_fake(_forward_outline)
    backward.register_fake(_backward_outline)
    forward.register_autograd(_differentiate, setup_context=_save)
    for operator in (forward, backward) if ordered else ():
        _register_effectful_op(operator._opoverload, _EffectType.ORDERED)
    return forward, backward


_PLAIN = _define("", len(_RESULTS) - 1)
_COUNTED = _define("_counted", len(_RESULTS))
_SPREAD = _define("_across_ranks", len(_RESULTS), ordered=True)


def _recipe(call: Checked) -> str:
    settings, problem = call.settings, call.problem
    norm, define = problem.norm, settings.define
    if define is norms.standardize:
        definition: Any = [norm.axes, norm.center]
    elif norm.channel_axis is None:
        definition = len(norm.axes)  # Their sizes may be symbolic.
    else:
        axis = int(settings.definition[-1])
        definition = [axis] if norm.groups is None else [norm.groups, axis]
    changes: dict[str, Any] = {"define": define.__name__, "definition": definition}
    eps, slope, offset = problem.scalars
    fields = settings._replace(
        eps=eps, negative_slope=slope, weight_offset=offset, out_dtype=problem.y.dtype, **changes
    )
    return json.dumps([fields, call.choices.backend, bool(call.return_sum), call.group])


@lru_cache(maxsize=1024)
def _parsed(recipe: str) -> tuple[Settings, Choices]:
    fields, backend, return_sum, group = _tuples(json.loads(recipe))
    settings = Settings(getattr(norms, fields[0]), *fields[1:])
    if isinstance(settings.activation, tuple):
        settings = settings._replace(activation=Program.from_json(settings.activation))
    return settings, Choices(backend, return_sum, return_stats=True, process_group=group)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _arguments(recipe: str, operands: Any) -> tuple[Settings, Choices, Arrays]:
    settings, choices = _parsed(recipe)
    if isinstance(rank := settings.definition, int):
        settings = settings._replace(definition=(tuple(operands[0].shape[-rank:]),))
    arrays = {n: t for n, t in zip(_READ, operands, strict=False) if t is not None}
    if settings.centered is not None:
        arrays |= zip(STATISTICS, operands[-2:], strict=True)
    elif settings.training is False:
        # Backward gets forward's copies of them, which for instance norm repeat over the batch.
        rows = (t if t.ndim == 1 else t.new_empty(t.shape[-1:]) for t in operands[-2:])
        arrays |= zip(RUNNING, rows, strict=True)
    return settings, choices, arrays


def _real_call(recipe: str, operands: Any) -> tuple[Call, Arrays]:
    settings, choices, arrays = _arguments(recipe, operands)
    guards.check_allocated(arrays)
    return find_call(_KIND, settings, choices, tuple(arrays), describe(_KIND, arrays)), arrays


def _names(wanted: list[bool]) -> tuple[str, ...]:
    return tuple(name for name, chosen in zip(DIFFERENTIABLE, wanted, strict=True) if chosen)


def _empty(like: Tensor, spec: TensorSpec) -> Tensor:
    dtype = tensors.DTYPES[spec.dtype]
    return torch.empty_permuted(like.shape, spec.order, dtype=dtype, device=like.device)
