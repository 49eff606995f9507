"""How long a new process takes to its first training step, with and without `convert`.

    python -m benchmarks.models.start [--rounds N] [--batch N] [MODEL ...]

A model is one of timm's, with random weights; by default, MobileNetV3. Each time is that of a new
process, which has imported PyTorch and built the model before the clock starts. anynorm's includes
its import. The first converted process starts with an empty cache, and the later ones take turns
with the stock model's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time, torch

import examples.model_libraries
import timm

name, batch, contender = sys.argv[1:]
model = timm.create_model(name)
x = torch.randn(int(batch), *model.default_cfg["input_size"])
start = time.perf_counter()
if contender == "converted":
    import anynorm

    anynorm.convert(model)
model(x).sum().backward()
print(time.perf_counter() - start)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["mobilenetv3_large_100"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", default="8")
    arguments = parser.parse_args()

    def seconds(model, contender):
        command = sys.executable, "-c", PROGRAM, model, arguments.batch, contender
        return float(subprocess.check_output(command))

    for model in arguments.models:
        with tempfile.TemporaryDirectory() as os.environ["ANYNORM_CACHE_DIR"]:
            first = seconds(model, "converted")
            rounds = [
                (seconds(model, "stock"), seconds(model, "converted"))
                for _ in range(arguments.rounds)
            ]
        stock, later = map(statistics.median, zip(*rounds, strict=True))
        print(f"{model}: stock {stock:.2f} s; converted {first:.2f} s, and later {later:.2f} s")


if __name__ == "__main__":
    main()
