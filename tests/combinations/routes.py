"""The ways in which a model comes to run anynorm's kernels."""

from dataclasses import dataclass, field

import torch

import anynorm


@dataclass(frozen=True)
class Route:
    name: str
    calls_functions: bool = False
    converts: bool = False
    backend: str | None = None  # That of `torch.compile`.
    options: dict = field(default_factory=dict, compare=False)

    @property
    def stock_backend(self):
        """The back end of PyTorch's that does the same to a graph, without anynorm."""
        if self.backend == "anynorm":
            return "inductor" if self.options.get("inductor") else "eager"
        return self.backend

    @property
    def uses_aot_autograd(self):
        return self.stock_backend in ("aot_eager", "inductor")

    def apply(self, model, recompute):
        """Return what is to be called in place of `model`."""
        options = dict(self.options)
        if self.calls_functions:
            for block in model.blocks:
                block.norm.uses_anynorm = True
        if self.converts:
            anynorm.convert(model, recompute=recompute)
        elif recompute:
            options["recompute"] = True
        if self.backend is None:
            return model
        return torch.compile(model, backend=self.backend, options=options or None)


EAGER = (Route("convert", converts=True), Route("functions", calls_functions=True))
COMPILED = (
    Route("backend", backend="anynorm"),
    Route("convert_backend", converts=True, backend="anynorm"),
    Route("convert_aot", converts=True, backend="aot_eager"),
)
COMPILED_FUNCTIONS = (
    Route("functions_backend", calls_functions=True, backend="anynorm"),
    Route("functions_aot", calls_functions=True, backend="aot_eager"),
)
INDUCTOR = (
    Route("convert_inductor", converts=True, backend="inductor"),
    Route("backend_inductor", backend="anynorm", options={"inductor": True}),
)
ROUTES = {route.name: route for route in (*EAGER, *COMPILED, *COMPILED_FUNCTIONS, *INDUCTOR)}
