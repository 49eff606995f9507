"""Calling an exported library from the tests, through `runner.c`."""

import struct
import subprocess
from pathlib import Path

import numpy as np

ARRAYS = 11  # As in runner.c.
REQUEST = struct.Struct(f"{8 + ARRAYS}q3d")
WARNINGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
GAP = 64  # Bytes around each array, which a call must leave alone.


def link(directory, source, *flags, compiler="cc"):
    program = directory / Path(source).stem
    paths = [f"-I{directory}", f"-L{directory}"]
    command = [compiler, *WARNINGS, *paths, source, "-o", program, "-lanynorm", "-lm", *flags]
    subprocess.run(command, check=True)
    return program


def link_runner(directory, functions, *flags, compiler="cc"):
    with (directory / "cases.h").open("w") as cases:
        for index, function in enumerate(functions):
            arguments = [f"array[{i}]" for i in range(len(function.arrays))]
            arguments += [f"r.{name}" for name in function.scalars]
            print(f"case {index}: return {function.name}({', '.join(arguments)});", file=cases)
    source = Path(__file__).with_name("runner.c")
    return link(directory, source, "-Wl,--wrap=malloc,--wrap=free", *flags, compiler=compiler)


class Library(subprocess.Popen):
    def __init__(self, functions, *command):
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.functions = functions

    def call(self, function, arrays, scalars, *, inside=None, mallocs=-1):
        """The status, and the outputs. `inside` puts an array at (another's name, bytes on).

        Checks that nothing but the outputs has changed, and after an error nothing at all.
        """
        arena, offsets = bytearray(b"\xff" * GAP), {}
        for name, array in arrays.items():
            offsets[name] = len(arena)
            arena += array.tobytes() + b"\xff" * (GAP + -array.nbytes % 8)
        offsets |= {name: offsets[host] + shift for name, (host, shift) in (inside or {}).items()}
        places = [offsets.get(array.name, -1) for array in function.arrays]
        names = "batch", "channels", "size", "groups", "layout", "eps", "negative_slope", "momentum"
        head = (
            self.functions.index(function),
            len(arena),
            mallocs,
            *(places + [-1] * ARRAYS)[:ARRAYS],
        )
        self.stdin.write(REQUEST.pack(*head, *(scalars.get(name, 0) for name in names)) + arena)
        self.stdin.flush()
        status, unfreed = struct.unpack("2q", self.stdout.read(16))
        after = self.stdout.read(len(arena))

        outputs = {}
        for name in (array.name for array in function.arrays if array.written and not status):
            if name in arrays:
                like, place = (
                    arrays[name],
                    slice(offsets[name], offsets[name] + arrays[name].nbytes),
                )
                arena[place] = after[place]
                outputs[name] = np.frombuffer(after[place], like.dtype).reshape(like.shape)
        assert np.array_equal(np.frombuffer(after, np.uint8), np.frombuffer(arena, np.uint8))
        assert unfreed == 0
        return status, outputs
