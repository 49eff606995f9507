"""wav2vec2-base gives a clip the same logits alone and in a padded batch, inside `masked`.

The model's first layer normalizes each channel over time. Padding enters those statistics whatever
the attention mask says, so a clip's logits depend on the longest clip beside it.
"""

import torch
from transformers import Wav2Vec2ForCTC

import anynorm

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000
SECONDS = (3.0, 1.7, 0.6)


@torch.no_grad()
def errors(model, clips):
    """For each clip, how far its logits in a batch are from those alone: stock, and masked."""
    batch = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    lengths = torch.tensor([len(clip) for clip in clips])
    attention_mask = torch.arange(batch.shape[1]) < lengths[:, None]
    # The group norm sees the first convolution's frames.
    frames = (lengths - model.config.conv_kernel[0]) // model.config.conv_stride[0] + 1

    stock = model(batch, attention_mask).logits
    anynorm.convert(model)
    with anynorm.masked(model, torch.arange(frames.max()) < frames[:, None]):
        masked = model(batch, attention_mask).logits
    for index, clip in enumerate(clips):
        alone = model(clip[None]).logits[0]
        differences = (each[index, : len(alone)] - alone for each in (stock, masked))
        yield [float(each.abs().max() / alone.abs().max()) for each in differences]


def chirp(seconds):
    """A rising tone in noise."""
    time = torch.arange(int(seconds * RATE)) / RATE
    return torch.sin(1500 * time * (1 + time)) + 0.1 * torch.randn_like(time)


def main():
    torch.manual_seed(0)
    found = errors(Wav2Vec2ForCTC.from_pretrained(MODEL), [chirp(each) for each in SECONDS])
    print("The largest change that padding makes, relative to the largest logit:")
    for seconds, (stock, masked) in zip(SECONDS, found, strict=True):
        print(f"  {seconds} s of {max(SECONDS)} s: stock {stock:.1e}, with a mask {masked:.1e}")
        assert masked < 1e-5


if __name__ == "__main__":
    main()
