"""The models that are timed.

Weights are random, so nothing is downloaded.
"""

import itertools
import os
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import nn

import examples.model_libraries  # noqa: F401 (it makes timm, diffusers and MONAI importable)

SLOWEST = 0.98  # The least speed-up that any contender should have over its baseline.


class Case(NamedTuple):
    """A row of the table. It is pickled for each contender's process, so `build` is no closure."""

    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    task: str  # A key of `tasks.TASKS`.
    channels_last: bool = False
    target: float = SLOWEST  # The speed-up over stock that the better contender should reach.
    inductor_target: float = SLOWEST  # The same with Inductor, over Inductor alone.
    share: int = 1  # Its weight in dividing `--minutes`. Long steps and close targets need more.

    def __str__(self):
        layout = ", channels-last" if self.channels_last else ""
        return f"{self.name} {self.task}{layout}, {'x'.join(map(str, self.shape))}"

    def model_and_input(self):
        """The stock model and its input, with the same values in every process."""
        torch.manual_seed(0)
        model = self.build().train(self.task == "training")
        x = torch.randint(1000, self.shape) if self.task == "decoding" else torch.randn(self.shape)
        if self.channels_last:
            model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
        return model, x


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def style_transfer():
    """The image transformation net of Johnson et al. (2016), with instance norm."""

    def block(inputs, outputs, size=3, stride=1):
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode="reflect")
        return conv, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()

    return nn.Sequential(
        *(*block(3, 32, size=9), *block(32, 64, stride=2), *block(64, 128, stride=2)),
        *(Residual(*block(128, 128), *block(128, 128)[:2]) for _ in range(5)),
        *(nn.Upsample(scale_factor=2), *block(128, 64)),
        *(nn.Upsample(scale_factor=2), *block(64, 32)),
        block(32, 3, size=9)[0],
    )


def smollm2():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(**sizes, **heads, num_hidden_layers=30, tie_word_embeddings=True)
    return LlamaForCausalLM(config)


def monai_unet():
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)


def vae_decoder():
    """Stable Diffusion's, at a quarter of its width."""
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (32, 64, 128, 128))


def mlp(norm, width=256, depth=4):
    blocks = ((nn.Linear(width, width), norm(width), nn.ReLU()) for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, 10))


class NnUNet(nn.Module):
    """A 3D U-Net with the blocks of nnU-Net: convolution, instance norm and leaky ReLU."""

    def __init__(self, widths=(16, 32, 64)):
        super().__init__()

        def block(inputs, outputs, stride=1):
            conv = nn.Conv3d(inputs, outputs, 3, stride, padding=1)
            norm = nn.InstanceNorm3d(outputs, affine=True)
            return nn.Sequential(conv, norm, nn.LeakyReLU(inplace=True))

        def stage(inputs, outputs, stride=1):
            return nn.Sequential(block(inputs, outputs, stride), block(outputs, outputs))

        levels = list(itertools.pairwise(widths))
        self.stem, self.head = stage(1, widths[0]), nn.Conv3d(widths[0], 2, 1)
        self.down = nn.ModuleList(stage(fine, coarse, stride=2) for fine, coarse in levels)
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in levels)
        self.merge = nn.ModuleList(stage(2 * fine, fine) for fine, _ in levels)

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(reversed(self.up), reversed(self.merge), strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def yolo11n():
    """Ultralytics' own model.

    Unless it is told otherwise, importing that package looks hosts up, turns telemetry on, allows
    itself to install packages, writes settings to the home folder, and asks for a single thread.
    """
    with tempfile.TemporaryDirectory() as settings:
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=settings)
        os.environ.update(YOLO_VERBOSE="0", OMP_NUM_THREADS=str(torch.get_num_threads()))
        from ultralytics.nn.tasks import DetectionModel

        return DetectionModel("yolo11n.yaml", verbose=False)


def timm_model(name):
    import timm

    return timm.create_model(name)


def timm_case(name, model, batch, task, **fields):
    return Case(name, partial(timm_model, model), (batch, 3, 224, 224), task, **fields)


LAST = {"channels_last": True}
CASES = [
    Case("Style transfer", style_transfer, (1, 3, 256, 256), "inference", **LAST, target=1.2),
    Case("VAE decoder", vae_decoder, (1, 4, 16, 16), "inference"),
    timm_case("ResNet-18", "resnet18", 1, "inference", **LAST, share=2),
    timm_case("ViT-Tiny", "vit_tiny_patch16_224", 1, "inference", share=2),
    Case("SmolLM2-135M", smollm2, (1, 16), "decoding", target=1.05, share=3),
    timm_case("ConvNeXt-Atto", "convnext_atto", 4, "training", **LAST, share=3),
    timm_case(
        "MobileNetV2",
        "mobilenetv2_100",
        16,
        "training",
        **LAST,
        target=1.8,
        inductor_target=1.5,
        share=6,
    ),
    Case("MONAI UNet", monai_unet, (1, 1, 64, 64, 64), "training", share=5),
    timm_case("ResNet-50", "resnet50", 16, "training", target=1.12, share=18),
    Case("nnU-Net", NnUNet, (1, 1, 64, 64, 64), "inference", share=2),
    Case("nnU-Net", NnUNet, (1, 1, 64, 64, 64), "training", share=5),
    *(
        Case(f"MLP with {norm.__name__}", partial(mlp, norm), (batch, 256), task)
        for norm in (nn.LayerNorm, nn.BatchNorm1d)
        for task in ("inference", "training")
        for batch in (1, 128)
        # One sample has no batch statistics.
        if (norm, task, batch) != (nn.BatchNorm1d, "training", 1)
    ),
]
# pip install --no-deps --target .venv/model-libraries ultralytics opencv-python-headless
if find_spec("ultralytics"):
    CASES.append(Case("YOLO11n", yolo11n, (8, 3, 320, 320), "training", target=1.05, share=6))
