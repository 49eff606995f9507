"""Compile the workloads' kernels for a GPU that is not there, and print a JSON line for each.

    python -m tests.triton.compiling sm_90 [--one-per-tile | --counted | --batches WORD ...]
    python -m tests.triton.compiling sm_90 --packed N [--alone]

It is a program of its own because Triton cannot compile in a process that interprets.
"""

import argparse
import json
import re
from dataclasses import replace
from unittest import mock

from triton.backends.compiler import GPUTarget

from anynorm._backends.triton import device
from anynorm._backends.triton.codegen import tiles
from anynorm._backends.triton.tuning import streams, whole
from anynorm._bench import cases
from anynorm._plan.dtypes import ITEMSIZE
from benchmarks.gpu import launches, sass

from . import counted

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
    """The kernels that a case launches, each with its plan."""
    with mock.patch.object(tiles, "NARROW_REACH", 0 if case.set == "wide" else tiles.NARROW_REACH):
        passes = launches.record(launches.Variant(case), device.H100_PROCESSORS)
    return [launch for found in passes.values() for launch in found.launches]


def is_aligned(plan):
    """Whether all lines of the large arrays start and end on a multiple of 16 bytes.

    Short rows of variable length do not count: aligned or not, they share one kernel.
    """
    if whole.ignores_alignment(plan):
        return False
    for name, dtype, access in plan.key.operands:
        if name in streams.streams(plan) and access != "uniform":
            line = plan.run.size if access == "transposed" else plan.lane.size * plan.fold.size
            if line * ITEMSIZE[dtype] % streams.ACCESS:
                return False
    return True


def stream_accesses(binary, code, plan):
    """For each load or store of each large array, the width in bits of its narrowest access."""
    full = [loop for loop in plan.loops if loop.size > 1]
    large = [name for name in streams.streams(plan) if all(loop.strides[name] for loop in full)]
    accesses, lines = {}, code.text.splitlines()
    for line, text in enumerate(lines, 1):
        if (access := re.search(r"tl\.(?:load|store)\((\w+)_ptr ", text)) and access[1] in large:
            accesses[line] = access[1]
    widths, strays = {line: set() for line in accesses}, []
    for line, instruction in _instructions(binary):
        bits = _bits(instruction)
        if line in widths and bits:
            widths[line].add(bits)
        elif bits and not (line and re.search(r"(weight|bias|slope)_ptr", lines[line - 1])):
            strays.append(bits)
    # For AMD, LLVM gives some accesses a neighbour's line, or 0. Those serve the lines without any.
    strays.sort()
    found = {name: [] for name in accesses.values()}
    for line, name in accesses.items():
        found[name].append(min(widths[line]) if widths[line] else strays.pop() if strays else 0)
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
    if ptx := re.search(r"(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", instruction):
        return int(ptx[1] or 1) * int(ptx[2])
    if copy := re.search(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+)", instruction):
        return 8 * int(copy[1], 16)
    if amd := re.search(r"(?:global|buffer)_(?:load|store)_(dword(?:x(\d))?)?", instruction):
        return 32 * int(amd[2] or 1) if amd[1] else 16
    return None


def resources(binary):
    if "amdgcn" not in binary.asm:
        return sass.resources(binary)._asdict()
    registers, spilled = (
        int(re.search(rf"\.{field}:\s+(\d+)", binary.asm["amdgcn"])[1])
        for field in ("vgpr_count", "vgpr_spill_count")
    )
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
    parser.add_argument(
        "--packed", type=int, metavar="N", help="the first N cases of segments only"
    )
    parser.add_argument("--alone", action="store_true", help="those with a single segment too")
    arguments = parser.parse_args()
    chosen = [*cases.load(), *extra_cases()]
    if arguments.batches:
        named = [c for c in cases.load() if any(word in str(c) for word in arguments.batches)]
        chosen = [replace(c, shape=(n, *c.shape[1:])) for c in named for n in (1, 67)]
    steps = [] if arguments.batches else counted.FEW
    if arguments.counted:
        chosen, steps = [], counted.ALL
    if arguments.packed:
        chosen, steps = [], counted.PACKED[: arguments.packed]
    if arguments.alone:
        steps += [case._replace(segments=1) for case in steps]
    found = [(case, *each) for case in chosen for each in record(case)]
    for case in steps:
        found += [(case, *each) for each in case.kernels(device.H100_PROCESSORS)]
    kernels = {}
    for case, kernel, plan in sorted(found, key=lambda each: len(each[1].code.statements)):
        code = kernel.code
        blocks = frozenset(re.findall(r"arange\(0, \d+\)\S*", code.statements))
        tile = (code.name, "x" in kernel.arrays and blocks, code.parameters[0].dtype)
        key = (*tile, case in counted.FEW) if arguments.one_per_tile else code
        kernels[key, (arguments.batches or arguments.alone) and case] = case, kernel, plan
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
