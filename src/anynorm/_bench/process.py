"""Starting a contender's process with an allocator setting, and pausing it between its turns."""

import os
import pickle
import platform
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from .contender import Settings
from .worker import Failure

# Freed memory stays in one heap, on huge pages. anynorm asks for huge pages itself, so without the
# last setting it would be the only contender to have them.
_WARM = {"mmap_max": 0, "trim_threshold": 1 << 40, "arena_max": 1, "hugetlb": 1}
WARM_ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{k}={v}" for k, v in _WARM.items())}
HAS_WARM = platform.libc_ver()[0] == "glibc"

# oneDNN may bring a newer C++ runtime than the system's, so it has to load before NumPy does. If
# that fails, the contender tries to load it again and reports the error.
_PROGRAM = f"""
import contextlib, ctypes, sys
with contextlib.suppress(OSError):
    libraries = list(map(ctypes.CDLL, sys.argv[1:]))
from {__package__}.worker import main
main(on_gpu={{on_gpu}})
"""


class Process:
    """A contender's process. It is paused between requests, because idle thread pools spin.

    Without `recycle`, anynorm allocates every output afresh.
    """

    def __init__(self, name: str, settings: Settings, allocator: str, recycle: bool = True) -> None:
        self._name, self._settings, self._allocator = name, settings, allocator
        self._environment = _environment(settings.threads, allocator)
        if settings.on_gpu:
            self._environment["TRITON_INTERPRET"] = str(int(settings.device == "interpreter"))
        if not recycle:
            self._environment["ANYNORM_POOL_MB"] = "0"
        self.launch()

    def launch(self) -> None:
        """Start it. The first answer is the contender's version."""
        preloaded = [self._settings.onednn_library] if self._name == "onednn" else []
        program = _PROGRAM.format(on_gpu=self._settings.on_gpu)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", program, *preloaded],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            # In a group of its own it does not get Ctrl-C. If this process dies while it is
            # paused, the system sends it SIGHUP.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # On Windows.
        )
        self.send("start", self._name, self._settings, self._allocator == "warm")

    def send(self, method: str, *arguments: Any) -> None:
        assert self._child.stdin
        self._signal("SIGCONT")
        with suppress(OSError):  # The pipe is broken, which `receive` reports.
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()

    def receive(self) -> Any:
        """The answer, or a `Failure`."""
        assert self._child.stdout
        try:
            answer = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            return Failure(f"its process ended with status {self._child.wait()}")
        self._signal("SIGSTOP")
        return answer

    def ask(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def revive(self) -> None:
        """Restart the process if it has crashed, so that a crash loses only one case."""
        if self._child.poll() is not None:
            self.restart()

    def restart(self) -> None:
        self.close()
        self.launch()
        self.receive()

    def close(self) -> None:
        with suppress(OSError), self._child:
            self._child.kill()

    def _signal(self, name: str) -> None:
        if os.name == "posix":
            self._child.send_signal(getattr(signal, name))


def _environment(threads: int, allocator: str) -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    if allocator == "warm":
        kept |= WARM_ALLOCATOR
    return kept | {
        "OMP_NUM_THREADS": str(threads),
        "PJRT_NPROC": str(threads),  # XLA's pool.
        "JAX_PLATFORMS": "cpu",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Its compile workers would not be paused.
    }
