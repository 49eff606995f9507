"""A network with group norms, run on an image tile by tile, with no seams.

A tile that is normalized by its own statistics gets its own brightness and contrast. Here each norm
first merges the statistics of all tiles. Only one tile's activations exist at any time, at the
price of one pass over the image for each norm.
"""

import itertools

import torch
from torch.nn import functional as F

import anynorm

WIDTHS, GROUPS = (3, 16, 16, 3), 4
HALO = len(WIDTHS) - 1  # Each 3x3 convolution looks one pixel further.


def network(x, kernels, stats):
    """Convolutions with a norm between each two. It stops early where `stats` runs out."""
    x = F.conv2d(x, kernels[0], padding=1)
    for kernel, given in zip(kernels[1:], stats, strict=False):
        x = F.conv2d(
            anynorm.group_norm(x, GROUPS, stats=given, activation="silu"), kernel, padding=1
        )
    return x


def tiles(image, size, kernels, stats):
    """Each tile's place and result. Its halo is cut off, so that every pixel counts once."""
    for corner in itertools.product(*(range(0, side, size) for side in image.shape[2:])):
        place = [slice(at, at + size) for at in corner]
        padded = [slice(max(at - HALO, 0), at + size + HALO) for at in corner]
        inside = [slice(min(at, HALO), min(at, HALO) + size) for at in corner]
        yield place, network(image[..., *padded], kernels, stats)[..., *inside]


def merged_statistics(image, size, kernels):
    stats = []
    for _ in kernels[1:]:
        inputs = tiles(image, size, kernels, stats)
        stats.append(sum(anynorm.moments(anynorm.group_norm, x, GROUPS) for _, x in inputs))
    return stats


def joined(image, size, kernels, stats):
    result = torch.empty_like(image)
    for place, tile in tiles(image, size, kernels, stats):
        result[..., *place] = tile
    return result


def main(size=1000, tile=256):
    torch.manual_seed(0)
    kernels = [torch.randn(b, a, 3, 3) / (3 * a**0.5) for a, b in itertools.pairwise(WIDTHS)]
    ramp = torch.linspace(0, 1, size)
    image = torch.stack([ramp.outer(ramp), ramp.outer(1 - ramp), (9 * ramp).sin().outer(ramp)])[
        None
    ]
    own = [None] * (len(kernels) - 1)
    whole = network(image, kernels, own)

    errors = []
    for name, stats in {
        "each tile's own statistics": own,
        "merged statistics": merged_statistics(image, tile, kernels),
    }.items():
        errors.append(
            float((joined(image, tile, kernels, stats) - whole).abs().max() / whole.std())
        )
        print(f"With {name}, the tiles are up to {errors[-1]:.1e} deviations off the whole image.")
    assert errors[1] < 1e-4 < 0.1 < errors[0]


if __name__ == "__main__":
    main()
