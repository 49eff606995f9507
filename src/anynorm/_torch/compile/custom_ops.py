"""The custom operators that stand for the kernels in a compiled graph.

They write to no argument, so running statistics and `out` are written by stock operators after
them. Their request is passed as JSON, which means the same in a process that reads a compile cache.

There are three pairs of forward and backward. The second has the counts as a further result, which
would slow the first. The third works across ranks, and is declared to have an effect; otherwise a
compiler might drop or reorder its collectives, and do so differently on a rank with other sizes.
A seventh operator serves inference. It has no gradient and returns no statistics, which halves the
cost of a call. An eighth makes the output from the statistics, so that backward can repeat it. The
forward operator then gives a receipt for it in place of `y`.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..._arrays.protocol import Arrays
from ..._backends import missing_backend
from ..._dispatch import cache
from ..._dispatch.binding import Binding
from ..._dispatch.functions import Values
from ..._dispatch.request import describe
from ..._plan import activations
from ..._plan.operands import DIFFERENTIABLE, IN_SUM, OPERANDS, RUNNING, STATISTICS, argument
from ..._plan.problem import Problem, Specs
from ..._plan.programs import Program
from ..._plan.request import Request
from ..._plan.spec import TensorSpec, dense
from ..._symbolic.sizes import Sizes, substitute
from .. import compat, guards, tensors
from ..allocation import run_in_model
from ..fallback.decomposition import update_running
from ..fallback.stock_operators import checked_momentum
from ..recompute import marks, receipts

ORDINARY = (Tensor, torch.nn.Parameter, *compat.TRACING_TENSORS)

# In the forward, `mean`, `var` and `count` are the given or frozen statistics, if there are any.
_OPERANDS = tuple(name for name, role in OPERANDS.items() if "forward" in role.read_by)
_BACKWARD_OPERANDS = (*_OPERANDS, "dy", "dsum", "output")
_RESULTS = ("y", "sum", *STATISTICS, "count")


class _Operators(NamedTuple):
    forward: Any
    backward: Any


def fallback_reason(arrays: Arrays, backend: str | None) -> str | None:
    """Why these tensors cannot take the operators."""
    if reason := compat.missing_api_reason():
        return reason
    for name, tensor in arrays.items():
        if type(tensor) not in ORDINARY:
            return f"{argument(name)} is a {type(tensor).__name__}"
    return guards.transformation() or missing_backend(arrays["x"].device, backend)


def run(problem: Problem, arrays: Arrays) -> None:
    """Add to `arrays` what a kernel would, and move any running statistics."""
    tensors.check_out(problem.request, arrays)
    momentum, out = checked_momentum(problem), arrays.get("y")
    operands = {name: arrays.get(name) for name in _OPERANDS}
    if problem.constant:
        constants = RUNNING if problem.frozen else STATISTICS
        operands |= zip(STATISTICS, (arrays[name].detach() for name in constants), strict=True)
    needs_statistics = problem.request.return_stats or problem.running or problem.group is not None
    needs_statistics = bool(needs_statistics or tensors.needs_gradient(arrays))
    recomputes = problem.request.recompute and _can_recompute(problem, arrays)
    operator = _INFERENCE
    if recomputes:
        operator = _Recomputed.apply
    elif needs_statistics and not problem.scales_rows:
        operator = _operators(problem.group, problem.counted).forward
    found = operator(to_json(problem, needs_statistics, recompute=recomputes), *operands.values())
    arrays |= zip(_result_names(problem, needs_statistics), found, strict=True)
    if problem.group is not None:
        _exempt_from_checkpointing()
    if problem.running:
        update_running(problem, arrays, momentum)
    if out is not None:
        arrays["y"] = out.copy_(arrays["y"])


def gradients(text: str, counted: bool, wanted: list[bool], arrays: Arrays) -> Arrays:
    """The backward pass of a call on one rank whose forward pass was not an operator's."""
    backward = _operators(None, counted).backward
    found = backward(text, wanted, *[arrays.get(name) for name in _BACKWARD_OPERANDS])
    return dict(zip(_names(wanted), found, strict=True))


def _can_recompute(problem: Problem, arrays: Arrays) -> bool:
    wanted = [name for name in problem.differentiable if arrays[name].requires_grad]
    return tensors.needs_gradient(arrays) and problem.can_recompute(wanted)


def _result_names(problem: Problem, with_statistics: bool) -> list[str]:
    """With statistics, an empty array stands for a sum that is not asked for."""
    names = ["y", "sum"] if with_statistics or problem.request.return_sum else ["y"]
    if with_statistics:
        names += [*STATISTICS, "count"] if problem.counted else STATISTICS
    return [*names, "row_scale"] if problem.scales_rows else names


def _exempt_from_checkpointing() -> None:
    """AOTAutograd cannot repeat an effect in backward. Untagged, its results are saved instead."""
    if (tracing := get_proxy_mode()) and not compat.MISSING:
        effects = tracing.tracer.graph.find_nodes(op="call_function", target=compat.WITH_EFFECTS)
        for node in effects[-1:]:
            node.meta.pop("recompute", None)


# On real tensors.


def _inference(text: str, *operands: Any) -> Any:
    # As in a model that is not compiled, only the outputs of training are recycled.
    return run_in_model(_forward, (text, *operands), {})


def _forward(text: str, *operands: Any) -> Any:
    if (found := cache.try_run(text, operands, {})) is not None:
        return found
    binding = _bind(text, _OPERANDS, operands)
    with binding.tracing():
        call = binding.call(*_restore(text, binding.guard_operands()))
        arrays = binding.arrays
        if call.problem.frozen:
            arrays = arrays | {"running_mean": arrays["mean"], "running_var": arrays["var"]}
        recomputes = call.problem.request.recompute
        arrays = call.forward(arrays, checksum=recomputes)
        if recomputes:
            x = arrays["sum" if call.problem.sum_replaces_summands else "x"]
            arrays["y"] = call.routine.call(receipts.issue, arrays["y"], arrays["checksum"], x)
        names = _result_names(call.problem, call.problem.request.return_stats)
        if "sum" in names and "sum" not in arrays:
            arrays["sum"] = call.executor.allocate(dense((0,), call.problem.specs["x"].dtype))
    results = tuple(arrays[name] for name in names)
    return binding.run(text, call.problem.request.function, results)


def _output(text: str, receipt: Tensor, *operands: Any) -> Tensor:
    if (y := receipts.take_output(receipt, operands[0])) is not None:
        return y
    return receipts.check(receipt, *_output_again(text, operands))


def _output_again(text: str, operands: Values) -> Any:
    owner = "output", text
    if (found := cache.try_run(owner, operands, {})) is not None:
        return found
    binding = _bind(text, _OPERANDS, operands)
    with binding.tracing():
        specs = binding.guard_operands()
        call = binding.call(*_restore(text, specs))
        made = call.output_again(binding.arrays, specs, checksum=True)
    return binding.run(owner, f"{call.problem.request.function}_recompute", made)


def _backward(text: str, wanted: list[bool], *operands: Any) -> Any:
    owner = text, *wanted
    if (found := cache.try_run(owner, operands, {})) is not None:
        return found
    binding = _bind(text, _BACKWARD_OPERANDS, operands)
    with binding.tracing():
        specs = binding.guard_operands()
        call = binding.call(*_restore(text, specs))
        gradients = call.backward(binding.arrays, specs, _names(wanted))
        results = call.routine.call(list, tuple(gradients.values()))
    return binding.run(owner, f"{call.problem.request.function}_backward", results)


def _bind(text: str, names: Sequence[str], operands: Values) -> Binding:
    arrays = _present(names, operands)
    guards.check_allocated(arrays)
    return Binding(names, operands, {}, arrays, _from_json(text).backend)


# On fake tensors.


def _forward_meta(text: str, *operands: Any) -> Any:
    problem, x = _traced_problem(text, operands), operands[0]
    norm = problem.norm
    total = x.new_empty(0)
    if problem.request.return_sum:
        total = _empty(x, problem.y.like(problem.sum_dtype))
    sizes = [
        x.shape[axis] if norm.groups is None or axis == 0 else norm.groups for axis in norm.kept
    ]
    y = x.new_empty((), dtype=torch.int64) if problem.request.recompute else _empty(x, problem.y)
    found = {"y": y, "sum": total}
    found |= {name: x.new_empty(sizes, dtype=torch.float64) for name in (*STATISTICS, "count")}
    found["row_scale"] = x.new_empty(sizes, dtype=torch.float32)
    return tuple(found[name] for name in _result_names(problem, problem.request.return_stats))


def _output_meta(text: str, receipt: Tensor, *operands: Any) -> Any:
    return _empty(operands[0], _traced_problem(text, operands).y)


def _inference_meta(text: str, *operands: Any) -> Any:
    return list(_forward_meta(text, *operands))


def _backward_meta(text: str, wanted: list[bool], *operands: Any) -> Any:
    arrays, names = _present(_BACKWARD_OPERANDS, operands), _names(wanted)
    fresh = _traced_problem(text, operands[: len(_OPERANDS)]).backward({}, names).fresh
    return [_empty(arrays[name], fresh["d" + name]) for name in names]


def _traced_problem(text: str, operands: Values) -> Problem:
    descriptions = describe(_present(_OPERANDS, operands))
    return Problem(*_restore(text, {name: each.spec for name, each in descriptions.items()}))


def _empty(like: Tensor, spec: TensorSpec) -> Tensor:
    dtype = tensors.DTYPES[spec.dtype]
    return torch.empty_permuted(like.shape, spec.order, dtype=dtype, device=like.device)


# Autograd.


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.text, *operands = inputs
    y, total, mean, var, *counts = output
    saved = dict(zip(_OPERANDS, operands, strict=True)) | {"mean": mean, "var": var}
    if counts:
        saved["count"] = counts[0]
    request, problem = _from_json(ctx.text), _traced_problem(ctx.text, operands)
    summands = [saved[name] for name in IN_SUM]
    # For each operand, the one whose gradient it gets; or "dy" if it gets that as it is.
    ctx.sources = {name: name for name in DIFFERENTIABLE}
    if problem.sum_replaces_summands:
        saved["x"], saved["pre_add"], ctx.sources["pre_add"] = total, None, "x"
    # Across ranks, backward must run even if only the residual has a gradient here.
    if problem.passes_dy_to_residual and request.process_group is None:
        saved["residual"], ctx.sources["residual"] = None, "dy"
    # Of an operand that is not kept, backward needs only the shape and dtype, so another stands in.
    wanted = [n for n, tensor in _present(_OPERANDS, operands).items() if tensor.requires_grad]
    kept = problem.kept_for_backward(wanted)
    if "output" in kept and saved["residual"] is not None:
        saved["residual"] = y
    if "x" not in kept:
        saved["x"], saved["pre_add"], ctx.sources["pre_add"] = None, None, "x"
    ctx.sum_dtype = tensors.DTYPES[problem.sum_dtype]
    ctx.operator = _operators(request.process_group, bool(counts)).backward
    ctx.save_for_backward(*saved.values(), y if "output" in kept else None)
    ctx.has_dsum = request.return_sum and any(t is not None and t.requires_grad for t in summands)
    ctx.mark_non_differentiable(mean, var, *counts, *([] if ctx.has_dsum else [total]))


def _differentiate(ctx: Any, dy: Tensor, dsum: Tensor, *_: Any) -> Any:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a compiled norm, or one with process_group, has only a plain first derivative, but "
            "create_graph=True asks for a second one"
        )
    needs = zip(_OPERANDS, ctx.needs_input_grad[1:], strict=False)
    sources = {name: ctx.sources[name] for name, needed in needs if needed}
    wanted = [name in sources.values() for name in DIFFERENTIABLE]
    found = {"dy": dy}
    if any(wanted):
        x, *saved, output = ctx.saved_tensors
        if x is None:
            x = (dy if output is None else output).to(ctx.sum_dtype)
        dsum_or_none = dsum if ctx.has_dsum else None
        gradients = ctx.operator(ctx.text, wanted, x, *saved, dy, dsum_or_none, output)
        found |= zip(_names(wanted), gradients, strict=True)
    # Autograd fits a shared gradient to each operand's shape and dtype.
    return None, *(found[sources[name]] if name in sources else None for name in _OPERANDS)


class _Recomputed(torch.autograd.Function):
    """The forward operator, with `y` from an operator of its own that backward can run again."""

    @staticmethod
    def forward(ctx: Any, text: str, *operands: Any) -> Any:
        request, given = _from_json(text), dict(zip(_OPERANDS, operands, strict=True))
        problem = _traced_problem(text, operands)
        forward = _operators(request.process_group, problem.counted).forward
        receipt, total, mean, var, *counts = forward(text, *operands)
        given |= {"mean": mean, "var": var}
        if counts:
            given["count"] = counts[0]
        if problem.sum_replaces_summands:
            given |= {"x": total, "pre_add": None}
        with marks.marking(given["x"]) as ctx.marked:
            y = _OUTPUT(text, receipt, *given.values())
        results = y, total, mean, var, *counts
        _save(ctx, (text, *operands), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        marks.unmark_if_exposed(ctx.marked)
        return _differentiate(ctx, *gradients)


# The operators, and their arguments.


_LIBRARY = torch.library.Library("anynorm", "DEF")
# The kernels take any strides. Without the first tag, Inductor would copy each operand back from
# the layout that it has chosen, such as channels-last around convolutions, to that of eager mode.
_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`torch.library.custom_op` would do, but its checks cost more than a small norm."""
    _LIBRARY.define(name + schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.anynorm, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


def _define_pair(suffix: str, results: int, ordered: bool = False) -> _Operators:
    schema = f"(str request, {_parameters(_OPERANDS)}) -> ({', '.join(['Tensor'] * results)})"
    forward = _define("forward" + suffix, schema, _forward, _forward_meta)
    schema = f"(str request, bool[] wanted, {_parameters(_BACKWARD_OPERANDS)}) -> Tensor[]"
    backward = _define("backward" + suffix, schema, _backward, _backward_meta)
    torch.library.register_autograd(forward, _differentiate, setup_context=_save, lib=_LIBRARY)
    if ordered:
        compat.keep_in_order(forward)
        compat.keep_in_order(backward)
    return _Operators(forward, backward)


def _parameters(names: Sequence[str]) -> str:
    return ", ".join(f"Tensor {n}" if n in ("x", "dy") else f"Tensor? {n}" for n in names)


_PLAIN = _define_pair("", len(_RESULTS) - 1)
_COUNTED = _define_pair("_counted", len(_RESULTS))
_ACROSS_RANKS = _define_pair("_across_ranks", len(_RESULTS), ordered=True)
_INFERENCE = _define(
    "inference", f"(str request, {_parameters(_OPERANDS)}) -> Tensor[]", _inference, _inference_meta
)
_OUTPUT = _define(
    "output",
    f"(str request, Tensor receipt, {_parameters(_OPERANDS)}) -> Tensor",
    _output,
    _output_meta,
)


def _operators(group: str | None, counted: bool) -> _Operators:
    if group is not None:
        return _ACROSS_RANKS
    return _COUNTED if counted else _PLAIN


def to_json(
    problem: Problem, return_stats: bool, sizes: Sizes = (), recompute: bool = False
) -> str:
    """The operators' first argument. `sizes` are the values of any symbols in the problem."""
    request = problem.request._replace(
        # The sizes may be symbolic, so only their number is kept.
        normalized_shape=(0,) * len(problem.request.normalized_shape),
        eps=problem.scalars.eps,
        momentum=None,
        process_group=problem.group,
        out_dtype=problem.y.dtype,
        return_stats=return_stats,
        recompute=recompute,
    )
    return json.dumps(substitute(request, sizes))


@lru_cache(1024)
def _from_json(text: str) -> Request:
    request = Request(*json.loads(text))
    for keyword in activations.KEYWORDS:
        if isinstance(steps := getattr(request, keyword), list):
            program: Any = Program.from_json(steps)
            request = request._replace(**{keyword: program})
    return request if request.axes is None else request._replace(axes=tuple(request.axes))


def _restore(text: str, specs: Specs) -> tuple[Request, Specs]:
    """The forward's request and specs, from the arguments of either operator."""
    request = _from_json(text)
    if rank := len(request.normalized_shape):
        request = request._replace(normalized_shape=specs["x"].shape[-rank:])
    statistics = {name: specs[name] for name in (*STATISTICS, "count") if name in specs}
    restored = {n: spec for n, spec in specs.items() if n in _OPERANDS and n not in statistics}
    if request.stats_centered is not None:
        restored |= statistics
    elif request.training is False:
        for name, spec in zip(RUNNING, (specs["mean"], specs["var"]), strict=True):
            # Backward gets forward's copies of them, which for instance norm repeat over the batch.
            restored[name] = spec if len(spec.shape) == 1 else dense(spec.shape[-1:], spec.dtype)
    return request, restored


def _present(names: Sequence[str], operands: Values) -> Arrays:
    return {n: tensor for n, tensor in zip(names, operands, strict=True) if tensor is not None}


def _names(wanted: list[bool]) -> tuple[str, ...]:
    return tuple(name for name, chosen in zip(DIFFERENTIABLE, wanted, strict=True) if chosen)
