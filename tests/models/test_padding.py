"""A mask makes wav2vec2's first layer independent of the padding, as the example shows."""

import runpy
from pathlib import Path

import pytest


@pytest.fixture
def example(library):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/padded_speech.py"))


def test_a_clip_has_the_same_features_alone_and_in_a_padded_batch(library, example):
    model = library("transformers.models.wav2vec2.modeling_wav2vec2")
    layer = model.Wav2Vec2GroupNormConvLayer(model.Wav2Vec2Config(conv_dim=(8,) * 7))
    clips = [example["chirp"](seconds) for seconds in (0.05, 0.031, 0.004)]

    stock, masked = zip(*example["errors"](layer, clips), strict=True)

    assert min(stock[1:]) > 0.1
    assert max(masked) < 1e-5


@pytest.mark.slow
def test_it_has_with_pretrained_weights(example, capsys):
    example["main"]()

    assert capsys.readouterr().out.count("with a mask") == len(example["SECONDS"])
