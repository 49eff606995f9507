"""A pytest plugin that compiles the kernels for an H100, and runs their PTX on the CPU.

    python -m pytest -p tests.triton.emulator tests/{arrays,contract,dispatch,triton}

It sees what Triton's interpreter cannot: the compiled order of a sum, misaligned accesses, and
races between warps. It does not see ptxas, the driver, or the errors of approximate instructions.
"""

import os
import struct
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

# CPU tensors under a name of their own, so that the suite takes them for a device's.
DEVICE = "cpu:0"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.option.device = DEVICE
    os.environ["TRITON_INTERPRET"] = "0"
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    # These entries have no machine code, so they must not meet the usual ones.
    os.environ["TRITON_CACHE_DIR"] = str(Path.home() / ".triton" / "anynorm-emulator")

    import torch
    import triton
    from triton.backends.nvidia.compiler import CUDABackend

    from anynorm._backends.triton import device, launch

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    driver = SimpleNamespace(get_current_stream=lambda index: 0)
    patch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    patch.setattr(CUDABackend, "make_cubin", lambda *arguments: b"")
    patch.setattr(torch.cuda, "current_device", lambda: None)
    patch.setattr(launch, "check", lambda framework, place: None)
    patch.setattr(device, "_load", load)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "triton-torch" in item.name]


@cache
def load(code, index, alignments):
    """Stands in for `device._load`. It compiles at the first launch, as many kernels have none."""

    @cache
    def compiled():
        from triton.backends.compiler import GPUTarget

        from anynorm._backends.triton import device

        from . import ptx

        binary = device.compile_for(code, GPUTarget("cuda", 90, 32), alignments)
        return ptx.parse(binary.asm["ptx"]), binary.metadata.shared

    def run(programs, stream, *arguments):
        from . import machine

        kernel, shared_bytes = compiled()
        bits = [_bits(p.dtype, value) for p, value in zip(code.parameters, arguments, strict=True)]
        # Triton appends the addresses of scratch areas, which these kernels do not use.
        bits += [0] * (len(kernel.parameters) - len(bits))
        parameters = dict(zip(kernel.parameters, bits, strict=True))
        machine.launch(kernel, programs, code.threads, shared_bytes, parameters)

    return run


def _bits(dtype, value):
    formats = {"float32": "<f", "float64": "<d"}
    return (
        int.from_bytes(struct.pack(formats[dtype], value), "little") if dtype in formats else value
    )
