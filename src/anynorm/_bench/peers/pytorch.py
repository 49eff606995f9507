"""The two peers that PyTorch has: eager mode, and `torch.compile`."""

import torch

from ..cases import Case
from ..contender import Contender, Settings, TimedCall
from ..data import Arrays
from ..pytorch import eager, step, tensors


class _PyTorch(Contender):
    version = str(torch.__version__)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        torch.set_num_threads(self.threads)


class Eager(_PyTorch):
    def forms(self, case: Case) -> list[str]:
        # PyTorch's instance norm returns a contiguous output, so in a model the gradient may well
        # be contiguous too. With one sample, PyTorch 2.13 is wrong for a channels-last gradient.
        # On CUDA its group norm returns one as well.
        drops_layout = case.op == "instance" or (case.op == "group" and self.device == "cuda")
        if drops_layout and case.layout == "channels_last" and case.backward:
            return ["as given", "contiguous gradient"]
        return ["as given"]

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        t = tensors(case, arrays, self.device)
        t |= {"dy": t["dy"].contiguous()} if form == "contiguous gradient" else {}
        return step(case, t, eager(case, t))


class Compiled(_PyTorch):
    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        # All cases compile the same function, so each call would test the earlier cases' guards.
        torch.compiler.reset()
        t = tensors(case, arrays, self.device)
        return step(case, t, torch.compile(eager(case, t), dynamic=False, fullgraph=True))
