"""Compile the kernels that no workload has for a GPU that is not there, and print their names.

python -m tests.triton.compiling_extras sm_90
"""

import sys

import triton
from triton.compiler import ASTSource

from anynorm._backends.triton import device
from anynorm._backends.triton.kernels import checksum
from anynorm._backends.triton.sequence import sequence
from anynorm._plan import activations, planner
from anynorm._plan.problem import Problem
from anynorm._plan.request import Request
from anynorm._plan.spec import dense

from .compiling import TARGETS


def checksum_kernel(word_bytes, target):
    names = checksum.add_checksum.arg_names[3:]
    constants = dict(zip(names, checksum.constants(word_bytes), strict=True))
    signature = {"words": f"*i{8 * word_bytes}", "total": "*i32", "size": "i32"}
    signature |= dict.fromkeys(names, "constexpr")
    return triton.compile(ASTSource(checksum.add_checksum, signature, constants), target)


def swish_kernel(target):
    swish = activations.trace(lambda z, m: z * m.sigmoid(1.7 * z))
    request = Request("layer_norm", normalized_shape=(64,), activation=swish)
    plan = planner.plan(Problem(request, {"x": dense((8, 64), "float32")}).forward())
    (kernel,) = sequence(plan, device.H100_PROCESSORS, interpreted=False).kernels
    return device.compile_for(kernel.code, target)


if __name__ == "__main__":
    chosen = TARGETS[sys.argv[1]]
    for binary in (checksum_kernel(2, chosen), checksum_kernel(4, chosen), swish_kernel(chosen)):
        print(binary.name)
