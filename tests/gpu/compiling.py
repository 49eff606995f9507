"""Compile the workloads' kernels for a GPU that is not there, and print a JSON line for each.

    python tests/gpu/compiling.py sm_90 [--one-per-tile | --counted | --batches WORD ...]

It is a program of its own because Triton cannot compile in a process that interprets.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import counted
import triton
from triton.backends.compiler import GPUTarget

from anynorm._backends.triton import device, launch, schedule, tiles
from anynorm._backends.triton.sequence import Sequence, sequence
from anynorm._bench import cases, data, ours, pytorch
from anynorm._plan.dtypes import ITEMSIZE
from anynorm._plan.operands import STREAMS

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def extra_cases():
    """What no workload reaches: float64, the other activations, long rows and 64-bit offsets."""
    by_source = {(case.source, case.backward): case for case in reversed(cases.load())}
    rows, columns = by_source["GPT-3 6.7B", True], by_source["SD VAE", True]
    changes = [
        (rows, {"dtype": "float64", "shape": (512, 1024), "fused": ("gelu",)}),
        (columns, {"dtype": "float64", "fused": ("relu6",)}),
        (rows, {"shape": (4096, 8192), "fused": ("pre_add",)}),
        (rows, {"shape": (1024, 16384), "fused": ("pre_add",), "backward": False}),
        (rows, {"shape": (64, 65536), "fused": ("silu",)}),
        (rows, {"set": "wide", "shape": (8191, 4096)}),
        (columns, {"set": "wide", "dtype": "bfloat16"}),
    ]
    return [replace(case, **change) for case, change in changes]


def record(case):
    """The kernels that a case launches, each with its plan (None for an update)."""
    arrays = {n: data.empty(shape, case.dtype, case.order(n)) for n, shape in case.operands.items()}
    found, t = [], pytorch.tensors(case, arrays)

    def launcher(plan, kind, place):
        kernels = sequence(plan, device.H100_PROCESSORS, interpreted=False).kernels
        found.extend((kernel, plan) for kernel in kernels)
        return lambda arrays: None

    def updater(steps: Sequence, place):
        found.extend((kernel, None) for kernel in steps.kernels)
        return lambda arrays, momentum: None

    with (
        mock.patch.multiple(launch, launcher=launcher, check=mock.DEFAULT),
        mock.patch.object(device, "launcher", updater),
        mock.patch.object(tiles, "NARROW_REACH", 0 if case.set == "wide" else tiles.NARROW_REACH),
    ):
        pytorch.step(case, t, ours.forward(case, t, backend="triton")).run()
    return found


def is_aligned(plan):
    """Whether every line of every large array starts and ends on a multiple of 16 bytes."""
    for name, dtype, access in plan.key.operands:
        if name in STREAMS and name != "mask" and access != "uniform":
            line = plan.run.size if access == "transposed" else plan.lane.size * plan.fold.size
            if line * ITEMSIZE[dtype] % schedule.ACCESS:
                return False
    return True


def stream_accesses(binary, code, plan):
    """For each load or store of each large array, the width in bits of its narrowest access."""
    full = [loop for loop in plan.loops if loop.size > 1]
    streams = [name for name in plan.key.names if name in STREAMS and name != "mask"]
    large = [name for name in streams if all(loop.strides[name] for loop in full)]
    accesses = {}
    for line, text in enumerate(code.text.splitlines(), 1):
        if (access := re.search(r"tl\.(?:load|store)\((\w+) ", text)) and access[1] in large:
            accesses[line] = access[1]
    widths = {line: set() for line in accesses}
    for line, instruction in _instructions(binary):
        if line in widths and (bits := _bits(instruction)):
            widths[line].add(bits)
    found = {name: [] for name in accesses.values()}
    for line, name in accesses.items():
        found[name].append(min(widths[line], default=0))
    return found


def _instructions(binary):
    """The instructions, each with the line of the kernel's source that it came from."""
    if "amdgcn" in binary.asm:
        line = 0
        for text in binary.asm["amdgcn"].splitlines():
            if place := re.match(r"\s*\.loc\s+(\d+) (\d+)", text):
                line = int(place[2]) if place[1] == "1" else 0
            yield line, text
        return
    # NVIDIA's accesses are inline PTX, whose lines are numbered rightly only before it is inlined.
    ir = binary.asm["llir"]
    places = dict(re.findall(r"^(!\d+) = !DILocation\(line: (\d+)", ir, re.MULTILINE))
    for text, place in re.findall(r"^(.* asm .*)!dbg (!\d+)", ir, re.MULTILINE):
        yield int(places.get(place, 0)), text


def _bits(instruction):
    if ptx := re.search(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", instruction):
        return int(ptx[1] or 1) * int(ptx[2])
    if copy := re.search(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+)", instruction):
        return 8 * int(copy[1], 16)
    if amd := re.search(r"(?:global|buffer)_(?:load|store)_(dword(?:x(\d))?)?", instruction):
        return 32 * int(amd[2] or 1) if amd[1] else 16
    return None


def resources(binary):
    if "amdgcn" in binary.asm:
        registers, spilled = (
            int(re.search(rf"\.{field}:\s+(\d+)", binary.asm["amdgcn"])[1])
            for field in ("vgpr_count", "vgpr_spill_count")
        )
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "spilled": spilled, "shared": binary.metadata.shared}


def order_of_sum(binary):
    """How the first sum's operand lies across threads, which decides the order of its additions."""
    ir = binary.asm["ttgir"]
    found = re.search(r'"tt\.reduce".*?axis = (\d).*?\}\) : \(tensor<(\w+), (#\w+)>', ir, re.DOTALL)
    return found and [found[1], found[2], re.search(rf"{found[3]} = (.*)", ir)[1]]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument(
        "--one-per-tile",
        action="store_true",
        help="of the kernels with one name, dtype and tile of the input, only the longest",
    )
    parser.add_argument("--counted", action="store_true", help="the cases of masks and ranks only")
    parser.add_argument("--batches", nargs="+", help="these workloads, at batch 1 and 67")
    arguments = parser.parse_args()
    chosen = [*cases.load(), *extra_cases()]
    if arguments.batches:
        named = [c for c in cases.load() if any(word in str(c) for word in arguments.batches)]
        chosen = [replace(c, shape=(n, *c.shape[1:])) for c in named for n in (1, 67)]
    found = [(case, *each) for case in chosen if not arguments.counted for each in record(case)]
    for case in counted.ALL if arguments.counted else () if arguments.batches else counted.FEW:
        found += [(case, *each) for each in case.kernels(device.H100_PROCESSORS)]
    kernels = {}
    for case, kernel, plan in sorted(found, key=lambda each: len(each[1].code.text)):
        code = kernel.code
        blocks = frozenset(re.findall(r"arange\(0, \d+\)\S*", code.text))
        tile = (code.name, "x" in kernel.arrays and blocks, code.parameters[0].dtype)
        key = (*tile, case in counted.FEW) if arguments.one_per_tile else code
        kernels[key, arguments.batches and case] = case, kernel, plan
    for case, kernel, plan in kernels.values():
        binary = device.compile_for(kernel.code, TARGETS[arguments.target])
        facts = {
            "case": str(case),
            "kernel": kernel.code.name,
            "batch": case.shape[0],
            "order": order_of_sum(binary),
            "programs": kernel.programs,
            "threads": kernel.code.threads,
            "aligned": plan is not None and is_aligned(plan),
            "bits": stream_accesses(binary, kernel.code, plan) if plan else {},
        }
        facts |= resources(binary)
        print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
