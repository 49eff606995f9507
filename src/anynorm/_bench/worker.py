"""The process that holds one contender. It answers pickled requests on its standard streams."""

import gc
import importlib
import os
import pickle
from typing import Any

import anynorm

from .. import _system
from .cases import Case
from .contender import OURS, PEERS, WITH_AUTOGRAD, Contender, Settings, TimedCall, Unsupported, turn
from .data import Arrays
from .truth import Sample

_CLASSES = {
    "anynorm": "ours.Ours",
    "direct": "ours.Direct",
    "eager": "peers.pytorch.Eager",
    "compile": "peers.pytorch.Compiled",
    "onnxruntime": "peers.onnxruntime.OnnxRuntime",
    "jax": "peers.jax.Jax",
    "onednn": "peers.onednn.OneDnn",
    "openvino": "peers.openvino.OpenVino",
    "liger": "peers.liger.Liger",
    "limit": "limit.Limit",
    "copy": "limit.Copy",
}


# Aligned allocations fragment glibc's heap, so it grows for up to a dozen calls before it reuses
# blocks. With the warm allocator, a turn that had page faults is repeated, unless it is very slow.
_RETAKES, _FEW_FAULTS, _SLOW_SECONDS = 16, 8, 1.2


class Failure(str):
    """The reason why a request failed, sent in place of its answer."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = "" if isinstance(error, Unsupported) else f"{type(error).__name__}: "
        return cls(" ".join(f"{kind}{error}".split())[:300])


class Server:
    """The requests that a contender's process answers."""

    contender: Contender
    classes = _CLASSES

    def start(self, name: str, settings: Settings, warm: bool) -> str:
        module, cls = self.classes[name].rsplit(".", 1)
        self.contender = getattr(importlib.import_module(f".{module}", __package__), cls)(settings)
        self.settings = settings
        self.computes = name in (*OURS, *PEERS)
        self.is_other_peer = name in PEERS and name not in WITH_AUTOGRAD
        self.steps: dict[str, TimedCall] = {}
        self.warm, self.retakes = warm, dict[str, int]()
        return self.contender.version

    def prepare(self, sample: Sample, only: str | None) -> dict[str, Arrays | Failure]:
        """Build each form, or `only` one, and run it once. The answer has the sampled results."""
        if self.is_other_peer and sample.case.is_for_pytorch_only:
            raise Unsupported("the benchmark gives it no gate and no 8-bit output")
        forms = [only] if only else self.contender.forms(sample.case)
        arrays = sample.inputs() if self.computes else {}
        answer: dict[str, Arrays | Failure] = {}
        for form in forms:
            try:
                step = self.build(sample.case, arrays, form)
                results = step.run()
                answer[form] = sample.of(step.read(results)) if self.computes and not only else {}
                self.steps[form], self.retakes[form] = step, _RETAKES
                del results
            except Exception as error:
                answer[form] = Failure.of(error)
        return answer

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        return self.contender.build(case, arrays, form)

    def time(self, form: str) -> float:
        step = self.steps[form]
        while self.warm and self.retakes[form]:
            before, seconds = _system.page_faults(), turn(step.run)
            if _system.page_faults() - before < _FEW_FAULTS or seconds > _SLOW_SECONDS:
                return seconds / step.calls
            self.retakes[form] -= 1
        return turn(step.run) / step.calls

    def use_threads(self, threads: int) -> None:
        anynorm.set_num_threads(threads)

    def grow(self, case: Case) -> dict[str, Any]:
        from . import growth

        return growth.measure(case)

    def release(self, trim: bool) -> None:
        """Drop the case. A warm allocator would keep gigabytes in each process, unless trimmed."""
        self.steps.clear()
        if trim:
            gc.collect()
            _system.trim_heap()


class GpuServer(Server):
    classes = _CLASSES | {"copy": "gpu.Copy"}

    def __init__(self) -> None:
        self.gpu = importlib.import_module(".gpu", __package__)  # It needs PyTorch.
        self.rotations: dict[str, Any] = {}

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        count = self.gpu.sets_of_operands(case, self.settings)
        steps = [self.contender.build(case, arrays, form) for _ in range(count)]
        self.rotations[form] = self.gpu.Rotation([step.run for step in steps], self.settings)
        return steps[0]

    def time(self, form: str) -> float:
        return self.rotations[form].turn()

    def host_times(self, form: str) -> list[float]:
        return self.rotations[form].host_seconds

    def release(self, trim: bool) -> None:
        self.rotations.clear()
        super().release(trim=False)
        gc.collect()
        self.gpu.release(self.settings)


def main(on_gpu: bool) -> None:
    # Send whatever a peer prints to stderr, so that stdout carries only the answers.
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = GpuServer() if on_gpu else Server()
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        try:
            answer = getattr(server, method)(*arguments)
        except Exception as error:
            answer = Failure.of(error)
        if method == "start":
            gc.freeze()  # So that `release` does not search the libraries' objects for garbage.
        pickle.dump(answer, answers)
        answers.flush()
