"""A clip's features from wav2vec2-base are the same alone and in a padded batch, given a mask.

The model's first layer normalizes each channel over time. Padding enters those statistics whatever
the attention mask says, so a clip's features depend on the longest clip beside it.
"""

import torch
from transformers import Wav2Vec2ForCTC

import anynorm

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000
SECONDS = (3.0, 1.7, 0.6)


def masked_first_layer(layer, batch, lengths):
    """The layer's convolution, and then its group norm and GELU in one masked call."""
    x, norm = layer.conv(batch[:, None]), layer.layer_norm
    frames = (lengths - layer.conv.kernel_size[0]) // layer.conv.stride[0] + 1
    mask = torch.arange(x.shape[-1]) < frames[:, None, None]  # Shaped (N, 1, T).
    return anynorm.group_norm(
        x, norm.num_groups, norm.weight, norm.bias, norm.eps, mask=mask, activation="gelu"
    )


@torch.no_grad()
def errors(layer, clips):
    """For each clip, how far the stock and the masked layer are in a batch from the clip alone."""
    batch = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    lengths = torch.tensor([len(clip) for clip in clips])
    batches = layer(batch[:, None]), masked_first_layer(layer, batch, lengths)
    for index, clip in enumerate(clips):
        alone = layer(clip[None, None])[0]
        differences = (each[index, :, : alone.shape[-1]] - alone for each in batches)
        yield [float(each.abs().max() / alone.abs().max()) for each in differences]


def chirp(seconds):
    """A rising tone in noise."""
    time = torch.arange(int(seconds * RATE)) / RATE
    return torch.sin(1500 * time * (1 + time)) + 0.1 * torch.randn_like(time)


def main():
    torch.manual_seed(0)
    layer = Wav2Vec2ForCTC.from_pretrained(MODEL).wav2vec2.feature_extractor.conv_layers[0]
    print("The largest change that padding makes, relative to the largest feature:")
    found = errors(layer, [chirp(seconds) for seconds in SECONDS])
    for seconds, (stock, masked) in zip(SECONDS, found, strict=True):
        print(f"  {seconds} s of {max(SECONDS)} s: stock {stock:.1e}, with a mask {masked:.1e}")
        assert masked < 1e-5


if __name__ == "__main__":
    main()
