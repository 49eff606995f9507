"""Whether Triton can run kernels on a device, found out before a model depends on it."""

import os
import re
import shutil
import subprocess
import sys

import torch

OLDEST_TRITON = (3, 3)  # The one that PyTorch 2.7 brings.
OLDEST_NVIDIA = (8, 0)  # The least compute capability that Triton supports.

_MOST_CHARACTERS = 200  # Of an error's text in a reason.


def unsupported_reason(place: torch.device) -> str | None:
    """Why the kernels cannot run on `place`, or None if they can. It may compile a small kernel."""
    try:
        import triton

        if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < OLDEST_TRITON:
            return f"Triton {triton.__version__} is older than {_dotted(OLDEST_TRITON)}"
        from . import device
    except Exception as error:  # A broken installation may raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed"
        return f"Triton cannot be imported ({_summary(error)})"
    # Without a GPU, a tensor on one is fake, and its graph is traced for another machine.
    if device.INTERPRETED or not torch.cuda.is_available():
        return None
    capability = torch.cuda.get_device_capability(place.index)
    if torch.version.hip is None and capability < OLDEST_NVIDIA:
        return (
            f"{torch.cuda.get_device_name(place.index)} has compute capability "
            f"{_dotted(capability)}, but Triton needs {_dotted(OLDEST_NVIDIA)}"
        )
    # The trial would not show this if its own launcher were in Triton's cache, and no other.
    if _lacks_c_compiler():
        return "Triton finds no C compiler for its launcher (install gcc or clang, or set CC)"
    try:
        device.load_trial_kernel(place.index)
    except subprocess.CalledProcessError as error:
        return (
            "Triton cannot build its launcher, which needs a C compiler, Python's headers and "
            f"the GPU driver's library ({_summary(error)})"
        )
    except Exception as error:
        name = torch.cuda.get_device_name(place.index)
        return f"Triton {triton.__version__} cannot load a kernel on {name} ({_summary(error)})"
    return None


def _lacks_c_compiler() -> bool:
    """Triton looks for these on Linux. Its ports to other systems bring their own."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return sys.platform == "linux" and not any(map(shutil.which, names))


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_MOST_CHARACTERS]
