"""anynorm as a contender: on PyTorch tensors with autograd, and on NumPy arrays without."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import anynorm

from .._plan.operands import argument
from .cases import Case
from .contender import Contender, Settings, TimedCall, as_tuple, name_results
from .data import Arrays


class Ours(Contender):
    version = anynorm.__version__

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        anynorm.set_num_threads(self.threads)
        # By default, stock operators would be timed under our name where Triton cannot work.
        self.options = {"backend": "triton"} if settings.on_gpu else {}

    def forms(self, case: Case) -> list[str]:
        return ["PyTorch tensors" if find_spec("torch") else "NumPy arrays"]

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        if form == "NumPy arrays":
            return numpy_step(case, arrays)
        from . import pytorch

        t = pytorch.tensors(case, arrays, self.device)
        return pytorch.step(case, t, forward(case, t, **self.options))


class Direct(Ours):
    version = ""

    def forms(self, case: Case) -> list[str]:
        return ["NumPy arrays"]


def forward(case: Case, t: dict[str, Any], **options: Any) -> Callable[[], Any]:
    function, arguments = case.norm(anynorm, t)
    return partial(function, t["x"], *arguments, **case.fusions(t), **options)


def numpy_step(case: Case, arrays: Arrays, **options: Any) -> TimedCall:
    function, arguments = case.norm(anynorm, arrays)
    saves = case.backward and case.op != "batch eval"
    first = forward(case, arrays, **options, **{"return_stats": True} if saves else {})

    keywords = case.fusions(arrays) | options
    fields = [argument(name) for name in case.leaves]
    if case.returns_sum:
        # As in autograd and in the peers: the sum is the norm's input, and its gradient is that of
        # both summands.
        del keywords["pre_add"], keywords["return_sum"]
        fields = ["input" if field == "pre_add" else field for field in fields]
    keywords["grad_sum"] = arrays.get("dsum")

    def both() -> tuple[Any, ...]:
        results = first()
        *outputs, saved = results if saves else (*as_tuple(results), None)
        x = outputs[1] if case.returns_sum else arrays["x"]
        grads = anynorm.backward(function, arrays["dy"], x, *arguments, saved=saved, **keywords)
        return *outputs, *map(vars(grads).get, fields)

    return TimedCall(both if case.backward else first, partial(name_results, case, arrays))
