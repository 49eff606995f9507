"""anynorm as a contender: on PyTorch tensors with autograd, and on NumPy arrays without."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import anynorm

from .cases import Case
from .contender import Contender, Settings, Step
from .data import Arrays

_GRADS_FIELDS = {"x": "input", "slope": "negative_slope"}


class Ours(Contender):
    version = anynorm.__version__

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        anynorm.set_num_threads(self.threads)

    def forms(self, case: Case) -> list[str]:
        return ["PyTorch tensors" if find_spec("torch") else "NumPy arrays"]

    def build(self, case: Case, arrays: Arrays, form: str) -> Step:
        if form == "NumPy arrays":
            return numpy_step(case, arrays)
        from . import pytorch

        t = pytorch.tensors(case, arrays)
        return pytorch.step(case, t, forward(case, t))


class Direct(Ours):
    version = ""

    def forms(self, case: Case) -> list[str]:
        return ["NumPy arrays"]


def forward(case: Case, t: dict[str, Any], **options: Any) -> Callable[[], Any]:
    function, arguments = case.norm(anynorm, t)
    return partial(function, t["x"], *arguments, **case.fusions(t), **options)


def numpy_step(case: Case, arrays: Arrays, **options: Any) -> Step:
    function, arguments = case.norm(anynorm, arrays)
    saves = case.backward and case.op != "batch eval"
    first = forward(case, arrays, **options, **{"return_stats": True} if saves else {})

    norm = arrays.get("dy"), arrays["x"], *arguments
    keywords = case.fusions(arrays) | options
    second = partial(anynorm.backward, function, *norm, grad_sum=arrays.get("dsum"), **keywords)
    fields = [_GRADS_FIELDS.get(name, name) for name in case.leaves]

    def both() -> tuple[Any, ...]:
        results = first()
        *outputs, saved = results if saves else (*_tuple(results), None)
        return *outputs, *map(vars(second(saved=saved)).get, fields)

    return Step(both if case.backward else first, partial(named, case, arrays))


def named(case: Case, t: dict[str, Any], results: Any) -> dict[str, Any]:
    """Name the outputs and then the gradients, and add the running statistics from `t`."""
    names = [*case.outputs, *(f"d{name}" for name in case.leaves)]
    return dict(zip(names, _tuple(results), strict=True)) | {n: t[n] for n in case.updated}


def _tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
