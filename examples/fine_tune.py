"""Fine-tune a pretrained MobileNetV2 on handwritten digits, with and without anynorm.

`make demo` installs what this needs, which is timm and the "demo" extra, and runs it. The weights
(14 MB) come from the Hugging Face Hub, and the images with scikit-learn.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F
from tqdm import tqdm

import anynorm

MODEL = "mobilenetv2_100.ra_in1k"
SIZE, BATCH, STEPS, HELD_OUT = 160, 24, 30, 192

# What each run does to the model. This line is all that differs between them.
RUNS = {
    "stock PyTorch": lambda model: model,
    "convert": anynorm.convert,
    "with recompute": partial(anynorm.convert, recompute=True),
}


class Outcome(NamedTuple):
    seconds: float  # Of the median step.
    megabytes: float  # How far training has raised the peak of the process's resident memory.
    losses: list[float]
    predictions: np.ndarray
    accuracy: float
    weights: np.ndarray


def create_model(pretrained):
    # `make` keeps timm and torchvision in a folder of their own, which this adds to the path.
    import model_libraries  # noqa: F401
    import timm

    torch.manual_seed(0)
    # Running statistics must follow quickly, as there are so few steps.
    model = timm.create_model(MODEL, pretrained=pretrained, num_classes=10, bn_momentum=0.3)
    torch.nn.init.normal_(model.classifier.weight, std=0.01)
    return model.to(memory_format=torch.channels_last)


def can_download():
    try:
        create_model(pretrained=True)
    except (OSError, RuntimeError) as error:
        print(f"{MODEL} cannot be downloaded, so it starts from random weights and learns little.")
        print(f"({str(error).splitlines()[0]})")
        return False
    return True


def batches():
    """Shuffled scans of 8 x 8 pixels, with their labels."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    scans = torch.tensor(digits.images[order], dtype=torch.float32).unsqueeze(1) / 4 - 2
    labels = torch.tensor(digits.target[order])
    return list(zip(scans.split(BATCH), labels.split(BATCH), strict=True))


def enlarged(scans):
    images = F.interpolate(scans, SIZE, mode="bilinear").expand(-1, 3, -1, -1)
    return images.contiguous(memory_format=torch.channels_last)


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def fine_tune(name, pretrained):
    model, data = RUNS[name](create_model(pretrained)), batches()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    before, times, losses = peak_megabytes(), [], []
    progress = tqdm(data[:STEPS], f"{name:15}", unit="step", ncols=88, file=sys.stdout)
    for scans, labels in progress:
        images, start = enlarged(scans), time.perf_counter()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    megabytes = peak_megabytes() - before

    held_out = data[STEPS : STEPS + HELD_OUT // BATCH]
    model.eval()
    with torch.no_grad():
        predictions = torch.cat([model(enlarged(scans)).argmax(1) for scans, _ in held_out])
        weights = torch.cat([parameter.flatten() for parameter in model.parameters()])
    accuracy = (predictions == torch.cat([labels for _, labels in held_out])).float().mean().item()
    seconds = statistics.median(times)
    return Outcome(seconds, megabytes, losses, predictions.numpy(), accuracy, weights.numpy())


def in_a_new_process(function, *arguments):
    """In one process, runs would share a heap and a peak, and each would distort the others."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def print_table(outcomes):
    stock, converted, recomputed = outcomes
    rows = {
        "Median step, ms": lambda run: f"{1000 * run.seconds:.0f}",
        "  speed-up": lambda run: f"{stock.seconds / run.seconds:.2f}x",
        "Memory for training, MB": lambda run: f"{run.megabytes:.0f}",
        "  share of stock": lambda run: f"{run.megabytes / stock.megabytes:.0%}",
        "First loss": lambda run: f"{run.losses[0]:.6f}",
        "Last loss": lambda run: f"{run.losses[-1]:.6f}",
        f"Accuracy on {HELD_OUT} others": lambda run: f"{run.accuracy:.1%}",
        "  same answer as stock": lambda run: (
            f"{(run.predictions == stock.predictions).mean():.1%}"
        ),
    }
    print(f"\n{'':24}" + "".join(f"{name:>16}" for name in RUNS))
    for title, cell in rows.items():
        print(f"{title:24}" + "".join(f"{cell(run):>16}" for run in outcomes))
    same = "the same" if np.array_equal(converted.weights, recomputed.weights) else "NOT the same"
    print(f"\nWith and without recompute, the trained weights are {same}, bit for bit.")
    print("Stock PyTorch rounds differently, and training amplifies that from step to step.")
    print("Gains are small where matrix products take the time, as in transformers and ResNets.")


def main():
    print(
        f"Fine-tuning MobileNetV2 on handwritten digits: {STEPS} steps of {BATCH} images, ", end=""
    )
    print(f"{SIZE} x {SIZE}, on {torch.get_num_threads()} threads.\n", flush=True)
    pretrained = in_a_new_process(can_download)
    print_table([in_a_new_process(fine_tune, name, pretrained) for name in RUNS])


if __name__ == "__main__":
    main()
