"""The C library's fused residual block against loops written by hand, on one thread."""

import argparse
import subprocess
from pathlib import Path

import numpy as np

from anynorm._export.interface import Function
from anynorm._export.library import export
from anynorm._export.target import find_target

SHAPES = [(1, 128, 28 * 28), (8, 256, 14 * 14), (8, 128, 56 * 56), (16, 256, 56 * 56)]
FUNCTIONS = [
    Function("group", mode, "float32", activation, residual=activation is not None)
    for activation in (None, "relu")
    for mode in ("forward", "backward")
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the library, unless it is there already")
    folder = parser.parse_args().folder
    if not (folder / "libanynorm.a").exists():
        export(folder, FUNCTIONS, find_target(None, "native"), openmp=False)
    program, source = folder / "c_residual", Path(__file__).with_suffix(".c")
    flags = "-O3", "-march=native", "-ffast-math", f"-I{folder}", f"-L{folder}"
    subprocess.run(["cc", *flags, source, "-o", program, "-lanynorm", "-lm"], check=True)

    print(
        "Each cell: the fused call's speed over loops by hand, over the unfused library (its ms)."
    )
    print("\n| Batch, channels, size | Layout | Forward | Backward |\n|---|---|--:|--:|")
    for shape in SHAPES:
        for last, layout in enumerate(("first", "last")):
            lines = subprocess.check_output([program, *map(str, (*shape, last))], text=True)
            cells = []
            for ways in np.loadtxt(lines.splitlines()).reshape(2, 3, -1):
                digests, (*others, fused) = ways[:, 0], ways[:, 1:]
                np.testing.assert_allclose(digests, digests[-1], rtol=1e-3)
                ratios = ", ".join(f"{np.median(other / fused):.2f}x" for other in others)
                cells.append(f"{ratios} ({np.median(fused) * 1e3:.3g})")
            print(f"| {', '.join(map(str, shape))} | {layout} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
