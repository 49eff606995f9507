"""Write anynorm.h and libanynorm.a, a C library of the CPU kernels that needs no Python."""

import argparse
from pathlib import Path

from .._export.interface import DTYPES, NORMS, functions
from .._plan.activations import BUILT_IN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="made if it is missing")
    add("--target", metavar="TRIPLE", help="such as aarch64-linux-gnu (default: this system)")
    add(
        "--cpu",
        metavar="NAME",
        help="LLVM's name of a processor, or native (default: x86-64-v3, or any Armv8-A)",
    )
    add("--openmp", action="store_true", help="use OpenMP's threads; then link with -fopenmp")
    add("--residual", action="store_true", help="add functions with a residual, and its gradient")
    for flag, choices, default in [
        ("--norm", NORMS, "all"),
        ("--dtype", DTYPES, "float32"),
        ("--activation", ["none", *BUILT_IN], "none"),
    ]:
        text = f"one or more of {', '.join(choices)} (default: {default})"
        add(flag, nargs="+", action="extend", choices=choices, metavar="NAME", help=text)


def run(arguments: argparse.Namespace) -> None:
    from .._export.library import export
    from .._export.target import find_target

    activations = [None if name == "none" else name for name in arguments.activation or ["none"]]
    norms, dtypes = arguments.norm or NORMS, arguments.dtype or ["float32"]
    wanted = functions(norms, dtypes, activations, arguments.residual)
    try:
        target = find_target(arguments.target, arguments.cpu)
        print(f"Compiling {len(wanted)} functions for {target.triple}, {target.cpu}.", flush=True)
        export(arguments.output, wanted, target, arguments.openmp)
    except (ValueError, OSError) as error:
        raise SystemExit(f"anynorm export: {error}") from None
    print(
        f"Wrote anynorm.h, libanynorm.a and their CMake and pkg-config files in {arguments.output}."
    )
