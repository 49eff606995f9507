"""Liger's Triton kernels, for the cases that it has one for."""

from functools import partial
from importlib import metadata

from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.group_norm import LigerGroupNormFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

from ..cases import Case
from ..contender import Contender, TimedCall, Unsupported
from ..data import Arrays
from ..pytorch import step, tensors

_KERNELS = {
    ("layer", ()): LigerLayerNormFunction,
    ("group", ()): LigerGroupNormFunction,
    ("rms", ()): LigerRMSNormFunction,
    ("rms", ("pre_add",)): LigerFusedAddRMSNormFunction,
}
# No offset to the weight, Llama's casts, and a backward that leaves `dy` for the next call.
_RMS_OPTIONS = 0.0, "llama", False


class Liger(Contender):
    version = metadata.version("liger-kernel")

    def forms(self, case: Case) -> list[str]:
        if (case.op, case.fused) not in _KERNELS or not case.affine:
            raise Unsupported("it has no such kernel")
        return ["only"]

    def build(self, case: Case, arrays: Arrays, form: str) -> TimedCall:
        t = tensors(case, arrays, self.device)
        operands = [t[name] for name in ("x", "pre_add", "weight", "bias") if name in t]
        settings = {
            "layer": (case.eps,),
            "group": (case.channels, case.groups, case.eps),
            "rms": (case.eps, *_RMS_OPTIONS),
        }
        function = _KERNELS[case.op, case.fused]
        return step(case, t, partial(function.apply, *operands, *settings[case.op]))
