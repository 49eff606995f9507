"""Training one converted model on a device, beside its stock self in float64."""

import copy

import torch
from torch import nn

import anynorm

STEPS = 8
TOLERANCE = 1e-3  # Of a loss, a parameter or a running statistic, relative to 1 or to itself.


def model(channels, side):
    """Four kinds of norm. On images of 64 x 64, some are split and some are whole."""
    pixels = (side // 2) ** 2
    return nn.Sequential(
        *(nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.SiLU()),
        *(nn.Conv2d(channels, channels, 3, 2, 1), nn.GroupNorm(2, channels), nn.SiLU()),
        *(nn.Flatten(2), nn.LayerNorm(pixels), nn.Linear(pixels, 4)),
        *(nn.Flatten(), nn.RMSNorm(4 * channels, 1e-6), nn.Linear(4 * channels, 10)),
    )


def train(network, images, labels):
    """The loss at each step."""
    optimizer, losses = torch.optim.SGD(network.parameters(), lr=0.02), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def check(device):
    """The losses, the largest differences from the stock model, and whether all is well."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # Its error would hide the norms'.
    batch, channels, side = (16, 32, 64) if device == "cuda" else (4, 4, 8)
    stock = model(channels, side).to(device, memory_format=torch.channels_last)
    converted = anynorm.convert(copy.deepcopy(stock))
    images = torch.randn(batch, 3, side, side, device=device)
    labels = torch.randint(10, (batch,), device=device)

    losses = train(converted, images, labels)
    expected = train(stock.double(), images.double(), labels)

    states = zip(converted.state_dict().values(), stock.state_dict().values(), strict=True)
    pairs = [(torch.tensor(losses), torch.tensor(expected)), *states]
    errors = [((a - b).abs() / b.abs().clamp(min=1)).max().item() for a, b in pairs]
    error, report = torch.tensor(errors).max().item(), anynorm.report(converted)
    ran_on_kernels = report.count("ran on triton\n") == 4
    passed = error < TOLERANCE and losses[-1] < losses[0] and ran_on_kernels
    return {"passed": passed, "losses": losses, "largest_error": error, "report": report}
