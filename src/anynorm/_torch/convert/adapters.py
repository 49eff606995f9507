"""Adapters: the forwards that `convert` gives to norm classes from outside PyTorch."""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import functional
from ..classes import EqualToStock, Forward, core_class, stock_class
from ..compat import own_children, parameter
from .modules import blocks, fusing, graphs, sync
from .modules.base import Converted
from .modules.call import run_module_norm, run_registered
from .modules.norms import REPLACEMENTS
from .premises.premises import NO_PREMISES, Premises, shared
from .premises.reach import premises_of_code
from .probe import graph_trials, search
from .probe.blueprints import Blueprint
from .probe.examples import example
from .probe.isolation import WithOwnGenerator, isolated
from .probe.stand_ins import noise
from .resemblance import resembles_a_norm, takes_statistics

# Only these libraries' norms are probed, that is, run to find out what they compute. Other code may
# do things that a probe cannot see, so it is left alone until it is registered.
_PROBED = ("transformers.models.", "diffusers.", "timm.", "torchvision.", "monai.")


class Adapter(NamedTuple):
    """A replacement for the forward of a class."""

    name: str  # What `report` calls the class.
    forward: Forward
    base: type[Converted] = Converted  # The first base of the converted class.
    takes_mask: bool = False  # Whether its statistics may span the spatial axes.
    has_shortcuts: bool = False  # Whether the forward tells `shortcuts` all that it does.
    fuses: str = ""  # As for `Converted`. The forward then takes an activation as `then`.
    premises: Premises = NO_PREMISES  # While they hold, it does what the stock forward would.


_REGISTERED: dict[type, Adapter | None] = {}  # None for a class whose modules are to be probed.
_REFUSED: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()  # With the reason.


def register(cls: type[nn.Module], forward: Callable[..., Any] | None = None) -> None:
    """Teach `convert` a norm class of your own.

    Without `forward`, the class is probed: run on random inputs, and compared with the known
    formulas. `convert` then does so for each of its modules that has other settings. A
    probe cannot see all that code may do, so run `verify` on a model that uses the class.

    Args:
        cls: A subclass of `torch.nn.Module`. Only this exact class is converted, not its
            subclasses.
        forward: Converted modules call `forward(module, ...)` in place of their own forward. It
            takes precedence over what `convert` knows by itself. It is not checked.

    Raises:
        ValueError: If no formula fits an example of the class. Where its constructor's arguments
            cannot be guessed there is no example, and `report` tells what `convert` has found.

    Example:
        >>> import anynorm, torch
        >>> class UnitRMS(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        >>> anynorm.nn.register(UnitRMS)
        >>> anynorm.convert(UnitRMS())(torch.tensor([[3.0, -3.0]]))
        tensor([[ 1.0000, -1.0000]])
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register: cls={cls!r} must be a subclass of torch.nn.Module")
    if forward is None:
        _check_example(cls)
        _REGISTERED[cls] = None
        return
    if not callable(forward):
        raise TypeError(f"register: forward={forward!r} must be a function of (module, input)")

    def recording_forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run_registered(self, forward, args, kwargs)

    _REGISTERED[cls] = Adapter("registered", recording_forward, takes_mask=True)


def _check_example(cls: type[nn.Module]) -> None:
    with isolated(), WithOwnGenerator():
        module = example(cls)
    if module is None or _leaves_it_to_a_child(module):
        return
    if isinstance(reason := search.identify(module, True), str):
        _REFUSED[cls] = reason
        raise ValueError(
            f"register: {cls.__name__} cannot be converted, since {reason}. Pass a forward for it."
        )


def _leaves_it_to_a_child(module: nn.Module) -> bool:
    """Whether it only wraps norms, as between transposes. `convert` takes those by themselves."""
    children = [each for each in own_children(module).values() if each is not None]
    are_norms = all(type(each) in REPLACEMENTS or has_own_adapter(each) for each in children)
    return bool(children) and are_norms and not takes_statistics(core_class(type(module)))


def registered(cls: type) -> Adapter | None:
    return _REGISTERED.get(cls)


def has_own_adapter(module: nn.Module) -> bool:
    """Whether its class is registered, or is known by its name."""
    cls = stock_class(module) or core_class(type(module))
    return cls in _REGISTERED or (cls.__module__.partition(".")[0], cls.__name__) in _KNOWN


def find(module: nn.Module) -> Adapter | str | None:
    """The adapter for `module`.

    If there is none, the result is the reason, or None if the module does not seem to be a norm.
    """
    cls = core_class(type(module))
    if known := _KNOWN.get((cls.__module__.partition(".")[0], cls.__name__)):
        return _checked(known, cls)
    is_probed = cls in _REGISTERED or cls.__module__.startswith(_PROBED)
    if not is_probed and cls in _REFUSED:
        return f"anynorm.nn.register has refused its class, since {_REFUSED[cls]}"
    if cls not in _REGISTERED and not resembles_a_norm(module):
        return None
    if _leaves_it_to_a_child(module):
        return None
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return _lazy_reason(module)
    if not is_probed:
        return "its class is unknown; anynorm.nn.register can add it"
    found = search.identify(module, at_own_width=cls in _REGISTERED)
    return found if isinstance(found, str) else _from_blueprint(*found, cls.forward)


def _checked(known: Callable[[Any], Adapter | None], cls: Any) -> Adapter | str:
    """The adapter of a class that has its own, which reads all the settings on each call."""
    premises = premises_of_code(cls)
    if premises.patches:
        return f"{premises.patches[0].label} has been replaced"
    return _with_premises(known, cls, shared(premises))


@cache
def _with_premises(
    known: Callable[[Any], Adapter | None], cls: Any, premises: Premises
) -> Adapter | str:
    if (adapter := known(cls)) is None:
        return "its forward is not the one that anynorm knows"
    return adapter._replace(premises=premises)


def _lazy_reason(module: Any) -> str:
    if isinstance(module.cls_to_become, EqualToStock):
        return "it is lazy, and will be converted by its first call"
    return "it is lazy; run the model once, then convert it"


@cache
def _from_blueprint(blueprint: Blueprint, premises: Premises, stock: Forward) -> Adapter:
    fuses = "channels" if blueprint.form.has_channels else "rows"
    return Adapter(
        blueprint.name,
        blueprint.forward(stock),
        takes_mask=blueprint.form.spans_pixels,
        has_shortcuts=True,
        fuses="" if blueprint.tail else fuses,
        premises=premises,
    )


SEQUENCE = Adapter("fuses its norm and activation", blocks.sequence, blocks.FusingBlock)


def _sequence(cls: Any) -> Adapter | None:
    """The adapter for a block of layers, if it still has the forward of `Sequential`."""
    return SEQUENCE if cls.forward is nn.Sequential.forward else None


def _convolution_block(cls: Any) -> Adapter | None:
    """The adapter for Ultralytics' `Conv`, if its forward is still the three calls in a row."""

    def expected(self: Any, x: Any) -> Any:
        return self.act(self.bn(self.conv(x)))

    code, known = getattr(cls.forward, "__code__", None), expected.__code__
    if code is None or (code.co_code, code.co_names) != (known.co_code, known.co_names):
        return None
    return SEQUENCE._replace(forward=blocks.convolution_block)


def for_sequence(cls: Any) -> Adapter | str | None:
    """The adapter for a subclass of `Sequential` that has no forward of its own."""
    # Quantization looks its own fused modules up by their classes.
    if cls.forward is not nn.Sequential.forward or cls.__module__.startswith("torch."):
        return None
    return _checked(_sequence, cls)


def _modulated_forward(self: Any, x: Tensor, emb: Tensor, **options: Any) -> Tensor:
    """The forward of diffusers' `AdaGroupNorm`, whose scale and shift come from an embedding."""
    scale, shift = self.linear(self.act(emb) if self.act else emb).chunk(2, dim=1)
    scale, shift = (each.expand(x.shape[0], -1) for each in (scale, shift))
    if x.dtype != scale.dtype:
        options["out_dtype"] = torch.promote_types(x.dtype, scale.dtype)
    arguments = x, self.num_groups, scale, shift, self.eps
    return run_module_norm(self, functional.group_norm, *arguments, weight_offset=1.0, **options)


def _modulated(cls: Any) -> Adapter | None:
    """The adapter for `AdaGroupNorm`, if it agrees with the installed version on an example."""
    with isolated():
        try:
            with WithOwnGenerator():
                module = cls(
                    embedding_dim=5, out_dim=6, num_groups=2, act_fn="silu", eps=0.3
                ).float()
            x, emb = noise((3, 6, 4, 2), seed=0), noise((3, 5), seed=1)
            found = _modulated_forward(module, x, emb, backend="reference")
            agrees = search.agree([found], [module.forward(x, emb)])
        except (AttributeError, RuntimeError, TypeError):  # Another version has other arguments.
            return None
    adapter = Adapter("modulated group norm", _modulated_forward, takes_mask=True)
    return adapter if agrees else None


def _synchronized_forward(self: Any, x: Tensor) -> Tensor:
    """The forward of timm's `SyncBatchNormAct`: the norm, then dropout, then an activation."""
    if (
        self.training
        and self.track_running_stats
        and parameter(self, "num_batches_tracked") is None
    ):
        return self._stock.forward(self, x)  # It raises.
    tail = [getattr(self, name, None) for name in ("drop", "act")]
    is_no_op = tail[0] is None or fusing.is_no_op(tail[0])
    if is_no_op and (fused := fusing.activation_options(tail[1], per_channel=True)):
        return sync.normalize(self, x, **fused)
    x = sync.normalize(self, x)
    for layer in tail:
        x = x if layer is None else layer(x)
    return x


def _synchronized(cls: Any) -> Adapter | None:
    """The adapter for `SyncBatchNormAct`, if it agrees with that class on an example."""
    with isolated():
        # In eval mode, which needs no other rank.
        module, x = cls(3, 0.3).float().eval(), noise((2, 3, 4), seed=0)
        module.drop, module.act = nn.Tanh(), nn.ReLU6()
        agrees = search.agree([_synchronized_forward(module, x)], [module.forward(x)])
    adapter = Adapter(
        "synchronized batch norm", _synchronized_forward, sync.Synchronized, takes_mask=True
    )
    return adapter if agrees else None


def _over_graphs(kind: graphs.GraphNormKind, cls: Any) -> Adapter | None:
    """The adapter for one of PyTorch Geometric's norms, if it agrees with the installed version."""
    agrees = graph_trials.agrees_with(cls, kind)
    return Adapter(kind.name, kind.forward(cls.forward)) if agrees else None


# Classes with an adapter of their own, by library and class name so that no library is imported.
# Each function checks that the installed class behaves as expected.
_KNOWN: dict[tuple[str, str], Callable[[Any], Adapter | None]] = {
    ("monai", "ADN"): _sequence,
    ("torchvision", "Conv2dNormActivation"): _sequence,
    ("torchvision", "Conv3dNormActivation"): _sequence,
    ("ultralytics", "Conv"): _convolution_block,
    ("ultralytics", "DWConv"): _convolution_block,
    ("timm", "SyncBatchNormAct"): _synchronized,
    ("diffusers", "AdaGroupNorm"): _modulated,
    ("torch_geometric", "GraphNorm"): partial(_over_graphs, graphs.GRAPH_NORM),
    ("torch_geometric", "InstanceNorm"): partial(_over_graphs, graphs.INSTANCE_NORM),
    ("torch_geometric", "LayerNorm"): partial(_over_graphs, graphs.LAYER_NORM),
    ("torch_geometric", "PairNorm"): partial(_over_graphs, graphs.PAIR_NORM),
}
