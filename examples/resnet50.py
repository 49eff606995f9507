"""Convert a pretrained ResNet-50, and compare it with stock PyTorch in results and in time."""

import copy
import statistics
import time

import torch
from sklearn.datasets import load_sample_images
from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetForImageClassification

import anynorm

MODEL = "microsoft/resnet-50"
BATCH = 8
ROUNDS = 5


def load_model():
    try:
        return ResNetForImageClassification.from_pretrained(MODEL)
    except OSError as error:
        print(f"{MODEL} cannot be downloaded: using random weights, so labels mean nothing.")
        print(f"({str(error).splitlines()[0]})")
        torch.manual_seed(0)
        return ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()


def load_photographs():
    """The two that come with scikit-learn, scaled and normalized as for ImageNet."""
    processor = ConvNextImageProcessorPil(
        size={"shortest_edge": 224},
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    pixels = processor(load_sample_images().images, return_tensors="pt").pixel_values
    return pixels.contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def classify(model, pixels):
    return model.eval()(pixels).logits


def train_step(model, pixels, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    optimizer.zero_grad()
    loss = model.train()(pixels, labels=labels).loss
    loss.backward()
    optimizer.step()
    return loss.item()


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def running_statistics(model):
    return torch.cat([buffer for name, buffer in model.named_buffers() if "running" in name])


def print_differences(title, stock, ours, exact):
    pairs = (ours, stock), (ours, exact), (stock, exact)
    print(f"  {title:20}" + "".join(f"{(a - b).norm() / b.norm():18.1e}" for a, b in pairs))


def print_times(title, run, models):
    """The models take turns, so that a busy moment on the machine slows both."""
    times = [[], []]
    for _ in range(ROUNDS):
        for model, found in zip(models, times, strict=True):
            start = time.perf_counter()
            run(model)
            found.append(time.perf_counter() - start)
    before, after = (1000 * statistics.median(found) for found in times)
    print(f"  {title:16}{before:6.0f} ms before, {after:6.0f} ms after: {before / after:.2f}x")


def main():
    stock = load_model().to(memory_format=torch.channels_last)
    converted = anynorm.convert(copy.deepcopy(stock))
    exact = copy.deepcopy(stock).double()
    models, photographs = (stock, converted), load_photographs()
    norms = sum(isinstance(module, anynorm.nn.BatchNorm2d) for module in converted.modules())
    print(f"Converted {norms} batch norms.\n\nClassification")

    expected, logits = (classify(model, photographs) for model in models)
    for index, name in enumerate(("china.jpg", "flower.jpg")):
        ours, theirs = (
            f"{stock.config.id2label[int(each[index].argmax())]} {each[index].softmax(0).max():.1%}"
            for each in (logits, expected)
        )
        print(f"  {name:12}{ours} (stock: {theirs})")

    pixels = photographs.repeat(BATCH // 2, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    labels = expected.argmax(1).repeat(BATCH // 2)
    expected_loss, loss = (train_step(model, pixels, labels) for model in models)
    print(f"\nTraining step\n  loss {loss:.6f} (stock: {expected_loss:.6f})")

    # Rounding flips some ReLUs, so two float32 runs differ far more in gradients than in logits.
    exact_logits = classify(exact, photographs.double())
    train_step(exact, pixels.double(), labels)
    columns = "anynorm to stock", "anynorm to f64", "stock to f64"
    print("\nRelative difference   " + "".join(f"{column:>18}" for column in columns))
    print_differences("logits", expected, logits, exact_logits)
    for read in (gradients, running_statistics):
        print_differences(read.__name__.replace("_", " "), *map(read, (*models, exact)))

    threads = torch.get_num_threads()
    print(f"\nTime for {BATCH} images, channels-last, on {threads} threads (median of {ROUNDS})")
    print_times("classification", lambda model: classify(model, pixels), models)
    print_times("training step", lambda model: train_step(model, pixels, labels), models)


if __name__ == "__main__":
    main()
