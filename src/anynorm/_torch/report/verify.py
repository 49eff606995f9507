"""Comparing a converted model with the stock one."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..classes import checked, core_class, stock_class, unconverted
from ..compat import Compiled, as_compiled, tree_leaves, tree_map
from ..compile import outcomes
from ..convert.conversion import replacement
from ..convert.modules.blocks import FusingBlock
from ..convert.modules.fusing import DROPOUTS
from ..masks.lookup import refuse_mask
from ..records import known_of
from .borrowing import Classes, lent, same_random_numbers, set_up

Results = dict[tuple[str, str], Tensor]  # By kind and name.

_KINDS = ("output", "gradient", "buffer")
# The relative size of the noise, about a hundred float32 roundings. That is enough to flip a ReLU
# wherever two correct implementations might disagree about its input's sign.
_NOISE = 1e-5
_MARGIN = 5  # A difference may be this many times the one that the noise causes.

_RANDOM_NUMBERS = (
    "If the model has dropout, verify it in eval mode: Inductor draws other random numbers."
)


def verify(model: nn.Module, *inputs: Any, **keywords: Any) -> str:
    """Check that a model gives the same results with anynorm's norms as with the stock ones.

    Outputs, gradients and buffers (running statistics among them) are compared, on copies of the
    model, in its present training or eval mode. A model that cannot be copied, such as a sharded
    one, runs itself, and gets its buffers and gradients back. Excluded modules stay stock.

    A model that is compiled, as a whole or in parts, also runs itself, just as it is. It is
    compared with the stock model in eager mode.

    A deep model amplifies rounding errors, so no fixed tolerance would suit all models. Instead the
    stock model runs once more, with noise of the size of rounding errors added to each norm's
    input. A difference is allowed if it is comparable to the one that this noise causes.

    Args:
        model: Any `torch.nn.Module`, converted or not, compiled or not. It is left unchanged.
        *inputs: Its positional arguments. A tensor's gradient is compared if it requires one.
        **keywords: Its keyword arguments.

    Returns:
        A summary, with the relative difference of the outputs, gradients and buffers.

    Raises:
        AssertionError: If the models differ. The message names the tensors that do.
        ValueError: If anynorm runs none of the model's norms, so that there is nothing to check.

    Example:
        >>> import anynorm, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
        >>> print(anynorm.verify(model, torch.randn(2, 4)))
        1 converted modules agree with the stock model
          outputs: 1, apart by ...
          gradients: 4, apart by ...
    """
    stock_classes, our_classes = _classes(checked("verify", model))
    for module in model.modules():
        refuse_mask(module, "verify compares it with its stock forward")
    norms = [name for name, cls in our_classes.items() if not issubclass(cls, FusingBlock)]
    compiled = [part for part in map(as_compiled, model.modules()) if part is not None]
    if compiled:
        # A copy would lose its compiled code, or run it on the original's parameters.
        with lent(model, {}):
            found = _run(model, inputs, keywords)
        subject = _compiled_subject(model, norms, compiled)
    elif norms:
        with _trial(model, our_classes) as trial:
            found = _run(trial, inputs, keywords)
        subject = f"{len(norms)} converted modules"
    else:
        raise ValueError(
            "verify: the model has no norm that convert takes, so there is nothing to compare; "
            "report(model) tells why"
        )
    stock_trial = _uncompiled if compiled else _trial
    with stock_trial(model, stock_classes) as trial:
        stock = _run(trial, inputs, keywords)
    # A float32 gradient that has come through a half type is no more precise than that.
    precision = max(_precision(value) for (kind, _), value in stock.items() if kind != "buffer")
    # The back end also takes norms that are no modules, so the model's own input gets noise too.
    noisy = [*norms, ""] if compiled else norms
    with stock_trial(model, stock_classes) as trial, _noise_before(trial, noisy, precision):
        perturbed = _run(trial, inputs, keywords)

    faults = [f"{kind} {name} exists in one model only" for kind, name in set(found) ^ set(stock)]
    lines = [f"{subject} agree with the stock model"]
    for kind in _KINDS:
        keys = [key for key in stock if key[0] == kind and key in found]
        sizes = {key: _distance(stock[key], torch.zeros_like(stock[key]), 0.0) for key in keys}
        # A gradient that is exactly zero in theory, such as that of a bias before a norm, consists
        # of rounding errors whose size depends on the other gradients.
        floor = max(sizes.values(), default=0.0) if kind == "gradient" else 0.0
        differences = []
        for key in keys:
            got, want = found[key], stock[key]
            if (got.shape, got.dtype) != (want.shape, want.dtype):
                faults.append(
                    f"{' '.join(key)} is {_describe(got)}, but the stock one is {_describe(want)}"
                )
                continue
            difference, noise = _distance(got, want), _distance(perturbed.get(key, want), want, 0.0)
            allowed = _MARGIN * noise + precision * sizes[key] + _NOISE / 10 * floor
            differences.append(difference)
            if not difference <= allowed:
                faults.append(
                    f"{' '.join(key)}, of size {sizes[key]:.3g}, differs by {difference:.3g}; "
                    f"rounding explains {allowed:.3g}"
                )
        if total := math.hypot(*sizes.values()):
            lines.append(f"  {kind}s: {len(keys)}, apart by {math.hypot(*differences) / total:.1e}")
    if faults:
        more = [f"and {len(faults) - 8} more"] if len(faults) > 8 else []
        if compiled and model.training:
            more.append(_RANDOM_NUMBERS)
        raise AssertionError("\n  ".join(["verify: the models differ", *faults[:8], *more]))
    return "\n".join(lines)


def _compiled_subject(model: nn.Module, norms: list[str], compiled: list[Compiled]) -> str:
    """What the summary calls our share of a compiled model, which has just run."""
    converted = [name for name in norms if stock_class(model.get_submodule(name))]
    if converted:
        return f"{len(converted)} converted modules and the compiled graphs"
    if any(notes and notes.outcomes for notes in map(outcomes.noted_for, compiled)):
        return "The compiled graphs"
    raise ValueError(
        "verify: anynorm runs no norm of this compiled model, so there is nothing to compare; "
        'convert the model, or compile it with backend="anynorm"'
    )


def _classes(model: nn.Module) -> tuple[Classes, Classes]:
    """The stock and the converted class of each module that is converted, or could be."""
    ours = {}
    for name, module in model.named_modules():
        if stock_class(module):
            ours[name] = core_class(type(module))
        elif not known_of(module).left_because and isinstance(cls := replacement(module), type):
            ours[name] = cls
    return {name: unconverted(cls) for name, cls in ours.items()}, ours


@contextmanager
def _trial(model: nn.Module, classes: Classes) -> Iterator[nn.Module]:
    """A copy of the model with these classes. A model that refuses to be copied is lent instead."""
    with ExitStack() as undo:
        try:
            with torch.inference_mode(False):
                model = copy.deepcopy(model)
        except (AssertionError, RuntimeError, TypeError):  # As sharded and pruned models raise.
            undo.enter_context(lent(model, classes))
        else:
            set_up(model, classes)
        for module in model.modules():
            if isinstance(module, DROPOUTS) and module.training and module.p:
                # A mask is drawn in memory order, which a converted instance norm may change.
                undo.enter_context(module.register_forward_pre_hook(_make_contiguous))
        yield model


@contextmanager
def _uncompiled(model: nn.Module, classes: Classes) -> Iterator[nn.Module]:
    """The model itself with these classes, and with `torch.compile` out of effect."""
    with torch.compiler.set_stance("force_eager"), lent(model, classes):
        yield model


def _make_contiguous(module: nn.Module, args: Any) -> Any:
    return args[0].contiguous(), *args[1:]


def _run(model: nn.Module, inputs: Any, keywords: Any) -> Results:
    """Run forward and backward on copies of the inputs, and collect all that is compared."""
    leaves: dict[str, Tensor] = {}

    def duplicate(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)  # Such as a cache, which the model fills.
        x = value.detach().clone()
        if value.requires_grad:
            leaves[f"input {len(leaves)}"] = x.requires_grad_()
        return x if value.is_leaf else x.clone()

    with torch.inference_mode(False), torch.enable_grad(), same_random_numbers(model):
        args, kwargs = tree_map(duplicate, (inputs, keywords))
        leaves |= {name: p for name, p in model.named_parameters() if p.requires_grad}
        outputs = [y for y in tree_leaves(model(*args, **kwargs)) if isinstance(y, Tensor)]
        if not outputs:
            raise ValueError("verify: the model returned no tensor, so nothing can be compared")
        results = {("output", str(index)): y.detach() for index, y in enumerate(outputs)}
        generator = torch.Generator().manual_seed(0)
        if tracked := [y for y in outputs if y.requires_grad]:
            dys = [_noise_like(y, generator) for y in tracked]
            # Unlike `grad`, this works with sharded parameters and with reentrant checkpoints.
            torch.autograd.backward(tracked, dys)
            gradients = {name: leaf.grad for name, leaf in leaves.items()}
            results |= {("gradient", f"of {n}"): g for n, g in gradients.items() if g is not None}
    results |= {("buffer", name): buffer.clone() for name, buffer in model.named_buffers()}
    # An offloaded tensor has no values between calls.
    return {key: _local(tensor).to_dense() for key, tensor in results.items() if not tensor.is_meta}


def _local(tensor: Any) -> Tensor:
    """This rank's part of a tensor that is spread over ranks."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@contextmanager
def _noise_before(model: nn.Module, norms: list[str], precision: float) -> Iterator[None]:
    """Perturb the input of each of the named norms."""

    def perturb(module: nn.Module, args: Any) -> Any:
        if not (args and isinstance(x := args[0], Tensor) and x.is_floating_point()):
            return args
        # The same noise on every call, as checkpointing needs.
        noise = _noise_like(x, torch.Generator().manual_seed(1))
        return x + noise * (max(precision, _precision(x)) * x.detach().abs().mean()), *args[1:]

    with ExitStack() as hooks:
        for name in norms:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(perturb))
        yield


def _noise_like(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(x.shape, generator=generator, device="cpu").to(x.device, x.dtype)


def _precision(x: Tensor) -> float:
    """The relative error to expect of a tensor of this dtype."""
    return max(_NOISE, torch.finfo(x.dtype).eps) if x.is_floating_point() else 0.0


def _distance(a: Tensor, b: Tensor, non_finite: float = math.inf) -> float:
    """The Euclidean distance between two tensors.

    Equal infinities, and two NaNs, are 0 apart. Any other pair with a NaN or an infinity is
    `non_finite` apart.
    """
    wide = torch.promote_types(a.dtype, torch.float64)
    a, b = a.cpu().to(wide), b.cpu().to(wide)
    apart = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b).abs()
    return float(apart.nan_to_num(non_finite, non_finite).norm())


def _describe(x: Tensor) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}"
