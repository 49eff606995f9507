"""What users combine with their norms. Each subclass of `Feature` is paired with all the others.

A feature acts on the stock model just as on ours, and changes values where it can: a hook that
was skipped, or a write that was lost, then shows in the results.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anynorm

from .networks import CHANNELS, EPS, Design, Network, WrittenRMSNorm

FEATURES = {}


class Feature:
    """Each run makes an instance of its own, and calls its methods in the order given here.

    To act inside the blocks, a feature also defines methods named after `networks.PLACES`.
    """

    block = None  # The design of a block that the model must have for it.
    group = None  # The features of a group are alternatives, and never meet.
    excludes = ()  # The names of those with which the stock model fails, or has no defined result.
    # Whether it can hide a fault of two others, as a mode does by sending the norms to stock
    # operators. A case that has it counts only for the pairs that it is a part of.
    hides_faults = False
    breaks_graph = False  # Then Dynamo compiles no checkpoint, and few of a norm's neighbours.

    def __init_subclass__(cls):
        if not cls.__name__.startswith("_"):
            FEATURES[cls.__name__] = cls

    @staticmethod
    def suits(route):
        return True

    def prepare(self, model, case):
        """Change the stock model, before the route is applied."""

    def wrap(self, run):
        """Replace `run.call` or `run.backward`, after the route is applied."""

    def between_steps(self, model, is_changed):
        """Change a setting, or change it back."""

    def around_step(self, run):
        return nullcontext()

    def mask(self, run):
        """The mask for the next forward pass, if this feature gives it one."""

    def around_forward(self, run, mask):
        return nullcontext()

    def after_forward(self, run):
        """Act while the blocks around the last forward pass are still open."""

    def before_backward(self, run, loss):
        """Return the loss to differentiate."""
        return loss

    def after_backward(self, run):
        pass


# anynorm's own


class RecomputeOption(Feature):
    """`convert(recompute=True)`, or that option of the back end."""

    group = "recompute"

    @staticmethod
    def suits(route):
        return route.converts or route.backend == "anynorm"


class RecomputeBlock(Feature):
    group = "recompute"

    def around_forward(self, run, mask):
        return anynorm.recompute() if run.is_ours else nullcontext()


class _Masking(Feature):
    """Each forward pass from the step `first_step` on has a mask of its own."""

    group = "mask"

    @staticmethod
    def suits(route):
        return route.converts or route.calls_functions

    def mask(self, run):
        return run.draw_mask() if run.step >= self.first_step else None

    def around_forward(self, run, mask):
        is_needed = run.is_ours and run.case.route.converts and mask is not None
        return anynorm.masked(run.model, mask) if is_needed else nullcontext()


class Masked(_Masking):
    first_step = 0


class MaskedInLaterStep(_Masking):
    first_step = 1


class _OfTheFunctions(Feature):
    @staticmethod
    def suits(route):
        return route.calls_functions


class Segments(_OfTheFunctions):
    """Each norm that takes segments gets its batch packed."""

    block = Design("group", "silu", residual=True)

    def prepare(self, model, case):
        for block in model.blocks:
            block.norm.is_packed = block.design.norm != "batch"


class Coefficients(_OfTheFunctions):
    """Each norm gets its scale from a function, which multiplies it by the mean weight."""

    def prepare(self, model, case):
        for block in model.blocks:
            block.norm.has_gain = True


class _OfConvert(Feature):
    group = "converted formula"

    @staticmethod
    def suits(route):
        return route.converts


class GraphNorm(_OfConvert):
    """A converted module that has both segments and coefficients."""

    block = Design("graph", "silu")


class ResponseNorm(_OfConvert):
    block = Design("response", residual=True)


# Checkpointing


class _Checkpointing(Feature):
    group = "checkpoint"
    hides_faults = True


class Checkpoint(_Checkpointing):
    def prepare(self, model, case):
        model.checkpoint = partial(checkpoint, use_reentrant=False)


class ReentrantCheckpoint(_Checkpointing):
    excludes = ("GradientPenalty",)

    def prepare(self, model, case):
        model.checkpoint = partial(checkpoint, use_reentrant=True)


class SelectiveCheckpoint(_Checkpointing):
    excludes = ("GradientPenalty", "BackwardTwice")

    def prepare(self, model, case):
        kept = [torch.ops.aten.convolution.default, torch.ops.aten.addmm.default]
        contexts = partial(create_selective_checkpoint_contexts, kept)
        model.checkpoint = partial(checkpoint, use_reentrant=False, context_fn=contexts)


class CheckpointAroundModel(Feature):
    """It encloses all that a route has set up, and any checkpoints of the blocks."""

    hides_faults = True

    def wrap(self, run):
        run.call = partial(checkpoint, run.call, use_reentrant=False)


# Layers


class Dropout(Feature):
    def after_activation(self, block, y):
        # Which values are dropped depends on the memory order, but not on the dtype.
        return F.dropout(y.contiguous(), 0.3, block.training)


class DropPath(Feature):
    def after_norm(self, block, y):
        if not block.training:
            return y
        return y * y.new_empty((len(y), 1, 1, 1)).bernoulli_(0.7).div_(0.7)


class InPlace(Feature):
    """Adds, activations and a product overwrite their inputs."""

    excludes = ("FullBackwardHook",)

    def prepare(self, model, case):
        for block in model.blocks:
            block.in_place = not block.keeps_norm_output
            if hasattr(block.activation, "inplace"):
                block.activation.inplace = True

    def after_norm(self, block, y):
        # Elsewhere the add or the activation is to follow the norm at once, and be fused.
        is_followed = block.design.residual or hasattr(block.activation, "inplace")
        return y.mul_(1.5) if block.in_place and not is_followed else y


class GraphBreak(Feature):
    hides_faults = breaks_graph = True

    @staticmethod
    def suits(route):
        return route.backend is not None

    def after_norm(self, block, y):
        torch._dynamo.graph_break()
        return y


class _CallsItsBase(Network):
    def forward(self, x, mask):
        return super(type(self), self).forward(x, mask)


class SuperOfOwnType(Feature):
    """This spelling recurses for ever in a subclass."""

    def prepare(self, model, case):
        model.__class__ = _CallsItsBase


# Writes that no version counter sees, as those of outside kernels and collectives


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, write):
        write(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy, None


@torch.compiler.disable
def _double_through_numpy(tensor):
    tensor.detach().numpy()[...] *= 2


def _double_through_data(tensor):
    tensor.data.mul_(2)


def _doubled(block, y, write):
    if block.keeps_norm_output:
        return y
    y = _Double.apply(y, write)
    # Autograd forbids a step in place on an input that a custom function has handed back.
    return y.clone() if block.in_place else y


class _WritesOutput(Feature):
    group = "write"


class OutputWrittenThroughNumPy(_WritesOutput):
    breaks_graph = True

    def after_norm(self, block, y):
        return _doubled(block, y, _double_through_numpy)


class OutputWrittenThroughData(_WritesOutput):
    def after_norm(self, block, y):
        return _doubled(block, y, _double_through_data)


class OutputDataReplaced(_WritesOutput):
    """As quantized networks do, for a straight-through gradient."""

    breaks_graph = True

    def after_norm(self, block, y):
        if not block.keeps_norm_output:
            y.data = y.data.sin()
        return y


class _WritesInput(Feature):
    """Stock instance norm keeps a copy of a channels-last input, so the model may overwrite it."""

    block = Design("instance", "silu", channels_last=True)
    group = "write"

    @staticmethod
    def suits(route):
        return not route.calls_functions  # The functions are documented to read their operands.


class InputWrittenThroughData(_WritesInput):
    def at_block_end(self, block, y, norm_input, residual):
        if block.design == self.block:
            _double_through_data(norm_input)
        return y


class InputWrittenInLaterStep(_WritesInput):
    is_writing = False

    def between_steps(self, model, is_changed):
        self.is_writing = is_changed

    def at_block_end(self, block, y, norm_input, residual):
        if self.is_writing and block.design == self.block:
            norm_input.mul_(2)
        return y


class ResidualWritten(_WritesInput):
    """A stock add keeps neither of its operands."""

    block = Design("group", "silu", residual=True)

    def at_block_end(self, block, y, norm_input, residual):
        if residual is not None:
            _double_through_data(residual)
        return y


# Custom functions that keep tensors


class _StoresGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, gain):
        ctx.save_for_backward(y, gain)
        return (y * gain).to(y.dtype)

    @staticmethod
    def backward(ctx, dy):
        y, gain = ctx.saved_tensors
        gradient = (dy * y).sum_to_size(gain.shape).to(gain.dtype).detach()
        gain.grad = gradient if gain.grad is None else gain.grad + gradient
        return (dy * gain).to(y.dtype), None


def _gain(block):
    return nn.Parameter(torch.ones(CHANNELS if block.has_tokens else (CHANNELS, 1, 1)))


class GradientStoredOnParameter(Feature):
    """A backward function needs the very parameter that it saved, as Megatron's does."""

    breaks_graph = True

    def prepare(self, model, case):
        for block in model.blocks:
            block.gain = _gain(block)

    def after_activation(self, block, y):
        return _StoresGradient.apply(y, block.gain)


class _DefersGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, later):
        ctx.save_for_backward(y)
        ctx.later = later
        return y / 2

    @staticmethod
    def backward(ctx, dy):
        ctx.later.append(ctx.saved_tensors[0])
        return dy / 2, None


class SavedTensorUsedLater(Feature):
    """A saved output is read after backward, as pipelines do for their weights' gradients."""

    breaks_graph = True

    def prepare(self, model, case):
        self.later = []
        for block in model.blocks:
            block.rectifier = nn.SiLU() if case.is_smooth else nn.ReLU()
            block.slope = _gain(block)

    def after_norm(self, block, y):
        # The product keeps the rectified output, and asks for it after the function has had `y`.
        rectified = block.rectifier(y) * block.slope
        return rectified.to(y.dtype) + _DefersGradient.apply(y, self.later)

    def after_backward(self, run):
        # The sum does not depend on the order in which backward reaches the blocks.
        run.record(
            "saved tensors", sum(each.detach().double().sum(0).flatten() for each in self.later)
        )
        self.later.clear()


# Hooks


def _norms_and_activations(model):
    """The modules that a fused call stands for."""
    return [
        module
        for block in model.blocks
        for module in ([block.norm] if block.calls_functions else block.norm.modules())
        if not isinstance(module, nn.Conv2d | nn.Identity)
    ]


class ForwardHook(Feature):
    def prepare(self, model, case):
        for module in _norms_and_activations(model):
            module.register_forward_hook(lambda module, args, y: y * 1.25)


class ForwardPreHook(Feature):
    def prepare(self, model, case):
        for module in _norms_and_activations(model):
            module.register_forward_pre_hook(lambda module, args: (args[0] * 0.75, *args[1:]))


def _scale_first_gradient(module, into, out):
    return None if into[0] is None else (into[0] * 1.5, *into[1:])


class FullBackwardHook(Feature):
    group = "backward hook"
    breaks_graph = True

    def prepare(self, model, case):
        for module in _norms_and_activations(model):
            module.register_full_backward_hook(_scale_first_gradient)


class OldBackwardHook(Feature):
    """It sees the gradients of the module's last operator, whichever that is."""

    group = "backward hook"
    breaks_graph = True
    block = Design("instance", "silu", channels_last=True)

    @staticmethod
    def suits(route):
        return not route.calls_functions

    def prepare(self, model, case):
        # A masked norm has no stock operator to compare with, so there the hook changes nothing.
        hook = (lambda *_: None) if case.in_group("mask") else _scale_first_gradient
        for norm in model.norms():
            norm.register_backward_hook(hook)


class TensorHook(Feature):
    def before_norm(self, block, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * 0.75)
        return x

    def after_norm(self, block, y):
        # Stock instance norm returns a view, and PyTorch loses the hooks of a view that is changed.
        if y.requires_grad and not (block.in_place and block.design.norm == "instance"):
            y.register_hook(lambda gradient: gradient * 1.5)
        return y


class SavedTensorHooks(Feature):
    """They keep a copy, as offloading does."""

    hides_faults = True

    def around_forward(self, run, mask):
        return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)


# Modes


class _WatchFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


class _WatchOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


class _Mode(Feature):
    group = "mode"
    hides_faults = True


class FunctionModeAroundForward(_Mode):
    def around_forward(self, run, mask):
        return _WatchFunctions()


class FunctionModeAroundStep(_Mode):
    def around_step(self, run):
        return _WatchFunctions()


class DispatchModeAroundForward(_Mode):
    def around_forward(self, run, mask):
        return _WatchOperators()


class DispatchModeAroundStep(_Mode):
    def around_step(self, run):
        return _WatchOperators()


class Autocast(Feature):
    """To float16, whose rounding hides an eighth of what that of bfloat16 does."""

    def around_forward(self, run, mask):
        return torch.autocast("cpu", torch.float16)


class Profiled(Feature):
    """The profile shows that kernels run, where nothing calls for stock operators."""

    @staticmethod
    def suits(route):
        return not route.uses_aot_autograd

    def around_step(self, run):
        return self.profile(run) if run.is_ours else nullcontext()

    @contextmanager
    def profile(self, run):
        with torch.autograd.profiler.profile() as profile:
            yield
        # A profile has only the events of its own thread.
        if not (
            run.case.has("BackwardInOtherThread") or any(map(_may_call_for_stock, run.features))
        ):
            names = {event.name for event in profile.function_events}
            kernels = [name for name in names if re.fullmatch(r"anynorm\.\w+_backward", name)]
            assert kernels, "no kernel ran in backward"


def _may_call_for_stock(feature):
    kinds = _Mode | SelectiveCheckpoint | TorchPatched | _WritesInput
    return isinstance(feature, kinds) or feature.breaks_graph


# The course of a step


class SecondForward(Feature):
    """Another batch, with another mask, goes through the model before the backward of both."""


class BackwardInsideBlocks(Feature):
    """Backward runs inside the `with` blocks of the last forward pass, and not after them."""

    hides_faults = True


def _in_other_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


class EvaluationInOtherThread(Feature):
    """A thread that is in none of the step's `with` blocks calls the model meanwhile."""

    def after_forward(self, run):
        y = _in_other_thread(torch.no_grad()(run.call), run.draw(), None)
        run.record("other thread's output", y)


class BackwardInOtherThread(Feature):
    """As it is on a GPU."""

    def wrap(self, run):
        run.backward = partial(_in_other_thread, run.backward)


class InferenceBeforeStep(Feature):
    """What this leaves in a cache must not be used in training."""

    def around_step(self, run):
        with torch.inference_mode():
            run.record("output in inference", run.call(run.draw(), None))
        return nullcontext()


class _MoreBackward(Feature):
    @staticmethod
    def suits(route):
        return not route.uses_aot_autograd  # Its graphs run backward once, and to the first order.


class BackwardTwice(_MoreBackward):
    def before_backward(self, run, loss):
        (loss / 2).backward(retain_graph=True)
        return loss


class GradientPenalty(_MoreBackward):
    # Hooks on modules and tensors would also fire in the second pass, for operators that differ.
    excludes = ("OldBackwardHook",)

    def before_backward(self, run, loss):
        gradients = torch.autograd.grad(loss, run.inputs, create_graph=True)
        return loss + sum(each.square().sum() for each in gradients) / 16


# Settings that change between steps


class EvalMode(Feature):
    def between_steps(self, model, is_changed):
        model.train(not is_changed)


class EpsChanged(Feature):
    def between_steps(self, model, is_changed):
        for norm in model.norms():
            norm.eps = 0.25 if is_changed else EPS


class MomentumChanged(Feature):
    """To a cumulative average, and then to another number."""

    def between_steps(self, model, is_changed):
        for norm in model.norms():
            if hasattr(norm, "momentum"):
                norm.momentum = None if is_changed else 0.5


class WeightsFrozen(Feature):
    def between_steps(self, model, is_changed):
        for norm in model.norms():
            norm.requires_grad_(not is_changed)


class _ChangesModules(Feature):
    @staticmethod
    def suits(route):
        return not route.calls_functions


class RegisteredSettingChanged(_ChangesModules):
    block = Design("written rms", gate=True)

    def between_steps(self, model, is_changed):
        for norm in model.norms():
            if isinstance(norm, WrittenRMSNorm):
                norm.adds_one = is_changed


class LibrarySettingChanged(_ChangesModules):
    """diffusers' RMS norm gets a bias."""

    block = Design("diffusers rms")

    def between_steps(self, model, is_changed):
        for block in model.blocks:
            if block.design.norm == self.block.norm:
                bias = nn.Parameter(torch.ones_like(block.norm.weight))
                block.norm.bias = bias if is_changed else None


class TorchPatched(Feature):
    """A tool replaces a norm function, and the forward of an activation that would be fused."""

    block = Design("timm", "silu", channels_last=True)
    is_patching = False

    @staticmethod
    def suits(route):
        # Dynamo does not notice that a class of PyTorch's is patched, and keeps its old graph.
        return route.converts and not route.backend

    def between_steps(self, model, is_changed):
        self.is_patching = is_changed

    def around_step(self, run):
        patches = ExitStack()
        if self.is_patching:
            patches.enter_context(mock.patch.object(nn.SiLU, "forward", lambda _, x: F.mish(x)))
            patches.enter_context(mock.patch.object(F, "layer_norm", _halved_layer_norm))
        return patches


def _halved_layer_norm(x, *args):
    return torch.layer_norm(x, *args) / 2
