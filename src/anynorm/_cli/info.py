"""Show the CPU, vector width, threads, cache, GPU and versions that the kernels would use."""

import argparse
import platform
from importlib import metadata

from .. import __version__, get_num_threads
from .._backends import why_no_cpu_kernels, why_no_gpu_kernels
from .._backends.cpu.jit.compile import host
from . import cache

_PACKAGES = ("numpy", "ml_dtypes", "llvmlite", "torch", "triton")
_ABSENT = "not installed"


def run(arguments: argparse.Namespace) -> None:
    versions = {package: _version(package) for package in _PACKAGES}
    lines = {
        "anynorm": __version__,
        **_processor(),
        "threads": get_num_threads(),
        "cache": cache.describe(),
        "GPU": "unknown without PyTorch" if versions["torch"] == _ABSENT else _gpus(),
        "Python": platform.python_version(),
    }
    for label, text in (lines | versions).items():
        print(f"{label:14}{text}")


def _processor() -> dict[str, str]:
    if reason := why_no_cpu_kernels():
        return {"CPU": f"no kernel can run, since {reason}"}
    try:
        machine = host()
    except ValueError as error:
        raise SystemExit(f"anynorm info: {error}") from None
    return {
        "CPU": f"{machine.cpu} ({platform.machine()})",
        "vector width": f"{machine.vector_bits} bits",
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return _ABSENT


def _gpus() -> str:
    import torch

    def describe(index: int) -> str:
        name = torch.cuda.get_device_name(index)
        reason = why_no_gpu_kernels(torch.device("cuda", index))
        return f"{name}: no kernel can run, since {reason}" if reason else name

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return "; ".join(map(describe, range(count))) or "none"
