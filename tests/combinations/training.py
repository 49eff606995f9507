"""A few training steps of one case's model, and all the values that they give."""

import warnings
from contextlib import ExitStack

import torch
from torch import nn

from .features import FEATURES
from .networks import SHAPE, Network


class Run:
    """The stock model in `dtype`, compiled if there is a `backend`; or with `is_ours`, ours.

    All runs with the same `seed` get the same numbers, each of which float32 can hold.
    """

    def __init__(self, case, seed, dtype=torch.float32, *, is_ours=False, backend=None):
        self.case, self.seed, self.dtype = case, seed, dtype
        self.is_ours, self.backend = is_ours, backend
        self.features = [FEATURES[name]() for name in case.features]
        self.generator = torch.Generator().manual_seed(seed)
        self.values = {}
        self.distance_to_kink = float("inf")  # The least of any ReLU's input. Only in float64.

    def train(self):
        # Hooks of the old kind, and Dynamo at each graph break, have much to say.
        with torch.random.fork_rng(devices=()), warnings.catch_warnings(action="ignore"):
            self._build()
            for step in range(self.case.steps):
                self.step = step
                for feature in self.features if self.step else ():
                    feature.between_steps(self.model, self.step % 2 == 1)
                self._draw_state()
                torch.manual_seed(self.seed + self.step)
                with ExitStack() as blocks:
                    for feature in self.features:
                        blocks.enter_context(feature.around_step(self))
                    self._forward_and_backward()
                self._record_state()
        return self

    def draw(self, shape=SHAPE):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def draw_mask(self):
        mask = torch.rand(SHAPE[:1] + SHAPE[2:], generator=self.generator) < 0.6
        mask[:, 0] = True  # Every statistic has enough values to be well conditioned.
        return mask

    def record(self, name, tensor):
        self.values[f"step {self.step}: {name}"] = (
            None if tensor is None else tensor.detach().clone()
        )

    def _build(self):
        case = self.case
        self.call = self.model = Network(case.designs(), self.features, case.route.calls_functions)
        for feature in self.features:
            feature.prepare(self.model, case)
        self.model.to(self.dtype)
        if self.dtype == torch.float64:
            for module in self.model.modules():
                if isinstance(module, nn.ReLU | nn.LeakyReLU):
                    module.register_forward_pre_hook(self._note_distance_to_kink)
        if self.backend or (self.is_ours and case.route.backend):
            torch.compiler.reset()
        if self.is_ours:
            self.call = case.route.apply(self.model, case.has("RecomputeOption"))
        elif case.in_group("mask"):
            self.model.mask_plainly()
        if self.backend:
            self.call = torch.compile(self.model, backend=self.backend)
        self.backward = torch.Tensor.backward
        for feature in self.features:
            feature.wrap(self)

    def _note_distance_to_kink(self, module, args):
        # A value that was masked or dropped is exactly 0 in every dtype.
        distances = args[0].detach().abs()
        least = torch.where(distances > 0, distances, 1).min().item()
        self.distance_to_kink = min(self.distance_to_kink, least)

    @torch.no_grad()
    def _draw_state(self):
        """New weights and statistics, in place. No step inherits the rounding of the last."""
        self.model.zero_grad()
        for name, tensor in sorted(self.model.state_dict().items()):
            if not tensor.is_floating_point():
                tensor.fill_(2)
                continue
            noise = torch.randn(tensor.shape, generator=self.generator)
            is_scale = name.endswith("running_var") or (
                tensor.ndim == 1 and name.endswith("weight")
            )
            tensor.copy_(1 + noise.clamp(-2, 2) / 4 if is_scale else noise * 0.4)

    def _forward_and_backward(self):
        self.inputs, loss = [], 0
        with ExitStack() as blocks:
            for index in range(2 if self.case.has("SecondForward") else 1):
                blocks.close()
                x, dy = self.draw().requires_grad_(), self.draw()
                masks = [feature.mask(self) for feature in self.features]
                mask = next((each for each in masks if each is not None), None)
                for feature in self.features:
                    blocks.enter_context(feature.around_forward(self, mask))
                y = self.call(x, mask)
                self.record(f"output {index}", y)
                self.inputs.append(x)
                loss = loss + (y * dy).sum()
            for feature in self.features:
                feature.after_forward(self)
            if not self.case.has("BackwardInsideBlocks"):
                blocks.close()
            for feature in self.features:
                loss = feature.before_backward(self, loss)
            self.backward(loss)
        for feature in self.features:
            feature.after_backward(self)

    def _record_state(self):
        for index, x in enumerate(self.inputs):
            self.record(f"gradient of input {index}", x.grad)
        for name, parameter in self.model.named_parameters():
            self.record(f"gradient of {name}", parameter.grad)
        for name, buffer in self.model.named_buffers():
            self.record(f"buffer {name}", buffer)
