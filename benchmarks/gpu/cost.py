"""Count what the GPU kernels execute, and estimate the share of a copy's speed that this allows.

    python -m benchmarks.gpu.cost [CASE ...] [--target sm_89 | --target sm_90]

It needs no GPU. A case is written as for `anynorm bench --case`, and may add `masked` or `ranks=N`.
The exit status is 1 if a bound is broken. docs/contributing/gpu.md has the bounds and the method.
"""

import argparse
import sys
from collections import Counter
from math import ceil, prod
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from anynorm._backends.triton import device
from anynorm._backends.triton.codegen.source import Kernel
from anynorm._plan.dtypes import ITEMSIZE
from anynorm._plan.operands import STREAMS

from . import sass
from .launches import Variant, record

MOST_FLOAT64 = 1.0  # Operations and conversions for each value, over all the kernels of a pass.
# Values computed, over those that exist: along widths and channels, and along the other sizes.
MOST_COMPUTED = 1.15
MOST_COMPUTED_VARIABLE = 1.5
LEAST_BOUNDED_LINE = 256  # Values. A shorter line is not cut so finely, to keep its loads wide.
MOST_SPLIT_LAUNCHES = {"memory": 3, "cache": 2, "tiny": 2}

CASES = [
    "layer 16384x4096 bfloat16 both",
    "layer 16384x5120 bfloat16 both",
    "rms 16384x3584 bfloat16 pre_add both",
    "rms 4096x14336 bfloat16 both",
    "layer 16384x768 float32 both",
    "layer 32x512x4096 bfloat16 both masked",
    "group 2x320x64x64 groups=32 bfloat16 silu forward",
    "group 2x320x64x64 groups=32 channels_last bfloat16 silu forward",
    "group 1x128x512x512 groups=32 bfloat16 silu forward",
    "group 1x128x512x512 groups=32 channels_last bfloat16 silu forward",
    "batch 256x64x56x56 channels_last bfloat16 relu both",
    "batch 256x64x56x56 channels_last bfloat16 relu both ranks=8",
    "batch 16x256x4000 float32 both masked",
    "batch 256x2048x7x7 bfloat16 relu both",
    "instance 1024x512x7x7 bfloat16 both",
    "layer 8192x8192 bfloat16 gelu both masked",
    "rms 262144x128 bfloat16 gate both",
    "rms 16384x4096 bfloat16 pre_gate both",
    "rms 16384x4096 bfloat16 pre_add float8_e4m3fn forward",
]


class Chip(NamedTuple):
    """A card's nominal figures. None was measured here."""

    name: str
    capability: int
    processors: int
    hertz: float
    bandwidth: float  # Bytes a second that a copy moves: nine tenths of the memory's peak.
    rates: dict[str, int]  # For each kind of instruction, a multiprocessor's results in a cycle.


_RATES = {"all": 128, "integer": 64, "exchange": 32, "special": 16}
CHIPS = {
    "sm_89": Chip(
        "RTX 4090", 89, 128, 2.52e9, 0.91e12, _RATES | {"float64": 2, "float64 conversion": 2}
    ),
    "sm_90": Chip(
        "H100", 90, 132, 1.98e9, 3.0e12, _RATES | {"float64": 64, "float64 conversion": 16}
    ),
}
LAUNCH_SECONDS = 2e-6  # The gap before a kernel, its ramp and its tail.


class Cost(NamedTuple):
    """Of one launch."""

    kernel: Kernel
    counts: Counter  # For one thread.
    resources: sass.Resources
    arrays: float  # Those that it reads and writes, scratch included, in units of the input.
    computed: float | None  # Values computed over those that exist, if it sweeps the input.

    @property
    def name(self):
        return self.kernel.code.name.removeprefix("anynorm_")

    def total(self, *kinds):
        threads = self.kernel.programs * self.kernel.code.threads
        return threads * sum(self.counts[kind] for kind in kinds)

    @property
    def float64(self):
        return self.total("float64", "float64 conversion")

    def seconds(self, chip, input_bytes):
        """The time that each unit would need alone. The longest bounds the kernel's."""
        threads = ceil(self.kernel.programs / chip.processors) * self.kernel.code.threads
        times = {
            k: threads * self.counts[k] / (rate * chip.hertz) for k, rate in chip.rates.items()
        }
        times["float64"] += times.pop("float64 conversion")
        times["issue"] = times.pop("all")
        return times | {"memory": self.arrays * input_bytes / chip.bandwidth}


def costs_of(launches, case, chip):
    costs, scratch = [], {}
    for kernel, plan in launches:
        binary = device.compile_for(kernel.code, GPUTarget("cuda", chip.capability, 32))
        scratch |= kernel.scratch
        nbytes = 0
        for name, dtype, _ in kernel.code.parameters[: len(kernel.arrays)]:
            if name in STREAMS:
                size = prod(loop.size for loop in plan.loops if loop.strides[name])
            else:
                size = scratch.get(name, 0)
            nbytes += size * ITEMSIZE[dtype.removeprefix("*")]
        counts = sass.count(binary, kernel.trips)
        sweeps_input = "x" in kernel.arrays and plan.size == prod(case.shape)
        computed = kernel.tiling.padding if sweeps_input else None
        arrays = nbytes / case.input_bytes
        costs.append(Cost(kernel, counts, sass.resources(binary), arrays, computed))
    return costs


def broken_bounds(variant, step, found, costs):
    """A sentence for each bound that one pass breaks."""
    case, names = variant.case, [cost.name for cost in costs]
    launches = len(costs) + len(found.stock)
    if found.waits:
        yield "the host waits for the device"
    if variant.ranks > 1:
        merges = sum(name.startswith("merge_rank") for name in names) + len(found.stock)
        if merges > 1:
            yield f"merging the ranks takes {merges} launches, not 1"
    elif step == "forward" and "moments" in names and launches > MOST_SPLIT_LAUNCHES[case.size]:
        yield f"it takes {launches} launches, above {MOST_SPLIT_LAUNCHES[case.size]}"
    if case.size != "memory" or case.dtype == "float64":
        return
    if (each := sum(cost.float64 for cost in costs) / prod(case.shape)) > MOST_FLOAT64:
        yield f"{each:.2f} float64 operations for each value, above {MOST_FLOAT64}"
    for cost in costs:
        tiling = cost.kernel.tiling
        if cost.computed and tiling.axes[-1].size >= LEAST_BOUNDED_LINE:
            variable = tiling.variable_padding
            bounds = (cost.computed / variable, MOST_COMPUTED), (variable, MOST_COMPUTED_VARIABLE)
            for computed, most in bounds:
                if computed > most:
                    yield f"{cost.name} computes {computed:.2f} of each value, above {most}"
        if cost.resources.spilled:
            yield f"{cost.name} spills {cost.resources.spilled} bytes in each thread"


def table(case, found, costs, least_arrays, chip):
    values = prod(case.shape)
    yield (
        f"  {'kernel':16}{'programs':>9}{'threads':>8}{'instructions':>13}{'float64':>8}"
        f"{'computed':>9}{'registers':>10}{'spilled':>8}{'arrays':>7}{'µs':>8}  bound by"
    )
    seconds = LAUNCH_SECONDS * len(found.stock)
    for cost in costs:
        times = cost.seconds(chip, case.input_bytes)
        unit = max(times, key=times.get)
        seconds += times[unit] + LAUNCH_SECONDS
        computed = f"{cost.computed:.2f}" if cost.computed else ""
        yield (
            f"  {cost.name:16}{cost.kernel.programs:9}{cost.kernel.code.threads:8}"
            f"{cost.total('all') / values:13.1f}{cost.float64 / values:8.2f}{computed:>9}"
            f"{cost.resources.registers:10}{cost.resources.spilled:8}{cost.arrays:7.2f}"
            f"{1e6 * times[unit]:8.1f}  {unit}"
        )
    yield from (f"  {name}" for name in found.stock)
    copy = least_arrays * case.input_bytes / chip.bandwidth + LAUNCH_SECONDS
    yield (
        f"  launches: {len(costs) + len(found.stock)}; "
        f"float64 for each value: {sum(cost.float64 for cost in costs) / values:.2f}; "
        f"arrays moved: {sum(cost.arrays for cost in costs):.2f} for {least_arrays}; "
        f"estimated ceiling: {min(copy / seconds, 1):.0%} of a copy"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    parser.add_argument("--target", choices=CHIPS, help="only this one")
    arguments = parser.parse_args()
    try:
        variants = [Variant.parse(text) for text in arguments.cases]
    except ValueError as error:
        parser.error(str(error))
    if device.INTERPRETED:
        parser.error("Triton cannot compile while TRITON_INTERPRET=1 is set")
    print(f"Triton {triton.__version__}. Instructions and float64 operations are for each value.")
    broken = []
    for variant in variants:
        for target in [arguments.target] if arguments.target else CHIPS:
            case, chip = variant.case, CHIPS[target]
            passes = record(variant, chip.processors).items()
            for (step, found), (reads, writes) in zip(passes, case.passes, strict=True):
                title = f"{variant}: {step} on {target} ({chip.name})"
                costs = costs_of(found.launches, case, chip)
                lines = table(case, found, costs, len(reads + writes), chip)
                print("", title, *lines, sep="\n", flush=True)
                broken += [
                    f"{title}: {each}" for each in broken_bounds(variant, step, found, costs)
                ]
    print("", *(f"BROKEN {each}" for each in broken), f"{len(broken)} bounds are broken.", sep="\n")
    sys.exit(1 if broken else 0)


if __name__ == "__main__":
    main()
