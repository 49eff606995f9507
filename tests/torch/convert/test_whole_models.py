"""Whole models give the stock results: small random ones always, pretrained ones when slow."""

import pytest
import torch

import anynorm

from .common import converted, noise, shaken

IDS = torch.arange(14).view(2, 7)
TEXT = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
WAV2VEC2 = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "layerdrop": 0.0}
WAV2VEC2 |= {"num_attention_heads": 2, "num_conv_pos_embedding_groups": 2}
WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8}
WHISPER |= {"max_source_positions": 10, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
T5 = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
MAMBA2 = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4}
QWEN3_NEXT = {"layer_types": ["linear_attention"], "mlp_only_layers": [0], "use_cache": False}
QWEN3_NEXT |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}

TRANSFORMERS = {
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        {"pixel_values": noise(3, 3, 32, 32)},
    ),
    "convnext": (
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 1.0},
        {"pixel_values": noise(2, 3, 16, 16)},
    ),
    "wav2vec2": (TEXT | WAV2VEC2, {"input_values": noise(2, 400)}),
    "whisper": (WHISPER, {"input_features": noise(2, 8, 20), "decoder_input_ids": IDS}),
    "llama": (TEXT | HEADS, {"input_ids": IDS}),
    "gemma3_text": (TEXT | HEADS, {"input_ids": IDS}),
    "olmo": (TEXT | HEADS, {"input_ids": IDS}),
    "cohere": (TEXT | HEADS | {"use_qk_norm": True}, {"input_ids": IDS}),
    "mamba2": (TEXT | MAMBA2, {"input_ids": IDS}),
    "qwen3_next": (TEXT | HEADS | QWEN3_NEXT, {"input_ids": IDS}),
    "t5": (T5, {"input_ids": IDS, "decoder_input_ids": IDS}),
}


def assert_all_converted_and_equal(model, *args, **kwargs):
    print(anynorm.verify(model, *args, **kwargs))
    ours = converted(model)
    ours(*args, **kwargs)
    print(report := anynorm.report(ours))
    assert "ran on cpu" in report and report.endswith("skipped: 0")
    assert "has not run" not in report and "composite" not in report and "stock" not in report
    return ours


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_small_transformers_model(library, name):
    transformers, (settings, inputs) = library("transformers"), TRANSFORMERS[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))

    assert_all_converted_and_equal(shaken(model), **inputs)


def test_transformers_still_knows_a_converted_norm_when_it_initializes_weights(library):
    transformers = library("transformers")
    model = converted(shaken(transformers.LlamaModel(transformers.LlamaConfig(**TEXT, **HEADS))))
    model.norm.weight._is_hf_initialized = False

    model._init_weights(model.norm)

    assert model.norm.weight.tolist() == [1] * 16


@pytest.mark.parametrize("name", ["test_efficientnet", "test_efficientnet_gn", "test_convnext"])
def test_a_small_timm_model(library, name):
    model = shaken(library("timm").create_model(name)).to(memory_format=torch.channels_last)

    assert_all_converted_and_equal(model, noise(4, 3, 64, 64))


def test_a_monai_unet_and_its_metadata(library):
    monai = library("monai")
    model = monai.networks.nets.UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=2)
    volume = monai.data.MetaTensor(noise(2, 1, 16, 16, 16), meta={"patient": 7})

    ours = assert_all_converted_and_equal(shaken(model), volume)

    assert ours(volume).meta["patient"] == 7
    assert "with leaky_relu" in anynorm.report(ours)


def test_a_diffusers_vae(library):
    model = library("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 16],
        norm_num_groups=4,
    )

    assert_all_converted_and_equal(shaken(model), noise(1, 3, 16, 16))


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_pretrained_resnet_50(library, training):
    transformers, name = library("transformers"), "microsoft/resnet-50"
    model = transformers.ResNetForImageClassification.from_pretrained(name).train(training)
    photographs = library("sklearn.datasets").load_sample_images().images
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(name)
    pixels = processor(photographs, return_tensors="pt").pixel_values

    ours = assert_all_converted_and_equal(model, pixels)

    assert torch.equal(*(m(pixels).logits.topk(5).indices for m in (ours, model)))


def sound():
    """Two seconds of a rising tone in noise, at 16 kHz."""
    seconds = torch.arange(32000) / 16000
    return torch.sin(1500 * seconds * (1 + seconds)) + 0.1 * noise(32000)


@pytest.mark.slow
def test_pretrained_wav2vec2(library):
    model = library("transformers").Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")

    ours = assert_all_converted_and_equal(model, sound()[None])

    assert torch.equal(*(m(sound()[None]).logits.argmax(-1) for m in (ours, model)))


@pytest.mark.slow
def test_pretrained_whisper(library):
    transformers, name = library("transformers"), "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extractor(sound().numpy(), sampling_rate=16000, return_tensors="pt").input_features

    ours = assert_all_converted_and_equal(model, features, decoder_input_ids=IDS[:1])

    assert torch.equal(*(m.generate(features, max_new_tokens=8) for m in (ours, model)))


@pytest.mark.slow
def test_pretrained_smollm2(library):
    transformers, name = library("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The capital of France is", return_tensors="pt")

    ours = assert_all_converted_and_equal(model, **prompt)

    found, stock = (m.generate(**prompt, max_new_tokens=20, do_sample=False) for m in (ours, model))
    assert torch.equal(found, stock) and "Paris" in tokenizer.decode(found[0])
