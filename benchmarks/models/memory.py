"""The `--memory` mode of the benchmark: what `recompute` saves and costs, beside checkpointing.

"Kept" adds up the storages that a forward pass saves for backward, without the parameters. It does
not see the statistics and parameters that a norm holds by itself, some kilobytes for each. The
ratio hardly depends on the batch. A contender that recomputes must give the very gradients of its
baseline. Checkpointing is around each block of the stock model.
"""

import hashlib
import statistics
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anynorm
from anynorm._bench.process import HAS_WARM

from .cases import LAST, Case, monai_unet, timm_case, vae_decoder
from .contenders import Contender, Process, peak_megabytes, set_step
from .tasks import whole_model

LONGEST = 1.08  # The most that a step may take with `recompute`, over one without.


class Row(NamedTuple):
    case: Case
    target: float  # The bytes kept by the better contender that recomputes, over the stock model's.
    blocks: tuple[str, ...]  # The names of the classes to checkpoint.

    def __str__(self):
        return str(self.case)


class Llama(nn.Module):
    """Eight layers of SmolLM2-135M, from embeddings to hidden states."""

    def __init__(self):
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"vocab_size": 1, "hidden_size": 576, "intermediate_size": 1536}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        tokens = {"bos_token_id": None, "eos_token_id": None}
        self.body = LlamaModel(LlamaConfig(**sizes, **heads, **tokens, num_hidden_layers=8))

    def forward(self, x):
        return self.body(inputs_embeds=x, use_cache=False).last_hidden_state


def densenet():
    from monai.networks.nets import DenseNet121

    return DenseNet121(spatial_dims=2, in_channels=3, out_channels=1000)


def _case(name, build, *shape):
    return Case(name, build, shape, "training")


_MOBILE = ("DepthwiseSeparableConv", "InvertedResidual")
ROWS = [
    Row(timm_case("MobileNetV2", "mobilenetv2_100", 16, "training", **LAST), 0.38, _MOBILE),
    Row(timm_case("EfficientNet-B0", "efficientnet_b0", 8, "training", **LAST), 0.45, _MOBILE),
    Row(_case("VAE decoder", vae_decoder, 1, 4, 24, 24), 0.45, ("ResnetBlock2D",)),
    Row(_case("MONAI UNet", monai_unet, 2, 1, 64, 64, 64), 0.53, ("ResidualUnit",)),
    Row(_case("DenseNet-121", densenet, 4, 3, 224, 224), 0.53, ("_DenseLayer",)),
    Row(timm_case("ResNet-50", "resnet50", 8, "training", **LAST), 0.76, ("Bottleneck",)),
    Row(timm_case("ViT-Small", "vit_small_patch16_224", 4, "training"), 0.88, ("Block",)),
    Row(_case("Llama", Llama, 4, 256, 576), 0.88, ("LlamaDecoderLayer",)),
]


def _compiled(name, baseline, **options):
    return Contender(name, baseline, backend="anynorm", options=options)


CONTENDERS = [
    Contender("stock", None),
    Contender("checkpoint", "stock"),
    Contender("convert", "stock", converts=True),
    Contender("convert+recompute", "convert", converts=True),
    _compiled("compile", "stock"),
    _compiled("compile+recompute", "compile", recompute=True),
    _compiled("compile+inductor", "stock", inductor=True),
    _compiled("compile+inductor+recompute", "compile+inductor", inductor=True, recompute=True),
]
TITLES = [
    *("Model", "Contender", "Kept, MB", "Over stock", "Peak, MB", "Step, ms"),
    *("Time over baseline", "Targets"),
]


def _recomputes(contender):
    return contender.name.endswith("+recompute")


def set_up(row, contender):
    """In a contender's process: build its model. Give the bytes kept, and the gradients' digest."""
    model, x = row.case.model_and_input()
    run = model
    if contender.name == "checkpoint":
        for module in model.modules():
            if type(module).__name__ in row.blocks:
                module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    if contender.converts:
        anynorm.convert(model, recompute=_recomputes(contender))
    if contender.backend:
        run = torch.compile(model, backend=contender.backend, options=contender.options)
    run(x).square().mean().backward()
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if parameter.grad is not None:
            digest.update(parameter.grad.contiguous().numpy())
    model.zero_grad()
    set_step(whole_model(run, x))
    return kept_bytes(run, x), digest.digest()


def kept_bytes(model, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        model(x)
    for tensor in (*model.parameters(), *model.buffers()):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def _verdicts(row, share, speed_up):
    if share is not None:
        yield f"{row.target} of stock: {'met' if share <= row.target else 'missed'}"
    if speed_up is not None:
        is_met, is_missed = 1 / speed_up.low <= LONGEST, 1 / speed_up.high > LONGEST
        yield f"{LONGEST}x: {'met' if is_met else 'missed' if is_missed else 'undecided'}"


def lines(row, contenders, time_them):
    """The table's lines for one model. `time_them` gives the times and speed-ups, by name."""
    kept, digests, peaks = {}, {}, {}
    with ExitStack() as stack:
        processes = {each.name: stack.enter_context(closing(Process())) for each in contenders}
        for each in contenders:
            kept[each.name], digests[each.name] = processes[each.name].ask(set_up, row, each)
            if HAS_WARM:  # That is, on Linux with glibc.
                peaks[each.name] = processes[each.name].ask(peak_megabytes)
        times, speed_ups = time_them(processes)
    for each in contenders:
        name, speed_up = each.name, speed_ups.get(each.name)
        share = kept[name] / kept["stock"] if "stock" in kept else None
        verdicts = list(_verdicts(row, share, speed_up)) if _recomputes(each) else []
        if _recomputes(each) and each.baseline in digests:
            verdicts.append(
                "same bits" if digests[name] == digests[each.baseline] else "OTHER BITS"
            )
        slower = ""
        if speed_up:
            low, median, high = (1 / ratio for ratio in reversed(speed_up))
            slower = f"{median:.2f}x {each.baseline} ({low:.2f} to {high:.2f})"
        yield [
            *(str(row) if each is contenders[0] else "", name),
            *(f"{kept[name] / 1e6:.0f}", "" if share is None else f"{share:.3f}"),
            f"{peaks[name]:.0f}" if peaks else "",
            f"{statistics.median(times[name]) * 1e3:.0f}" if times else "",
            *(slower, "; ".join(verdicts)),
        ]
