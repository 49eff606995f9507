"""Arrays as users have them give the clean array's result, or an error that names the cause."""

import numpy as np
import pytest
import torch

from anynorm import batch_norm, layer_norm
from support import assert_same_bits, noise

SHAPE = (5, 37)


def read_only(x):
    x.flags.writeable = False
    return x


def byte_swapped(x):
    return x.astype(x.dtype.newbyteorder())


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def field_of_a_record(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def subclass(x):
    return x.view(type("Image", (np.ndarray,), {}))


def parameter(x):
    return torch.nn.Parameter(torch.from_numpy(x))


def negated_view(x):
    return torch.complex(torch.from_numpy(x), torch.from_numpy(-x)).conj().imag


@pytest.mark.parametrize(
    "form",
    [read_only, byte_swapped, unaligned, field_of_a_record, subclass, parameter, negated_view],
)
def test_unusual_arrays_give_the_clean_arrays_result(form):
    x, weight = noise(SHAPE), noise(37, seed=1)

    assert_same_bits(layer_norm(form(x), 37, form(weight)), layer_norm(x, 37, weight))


def test_a_memory_mapped_file_is_read_and_written_in_place(tmp_path):
    np.save(tmp_path / "x.npy", noise(SHAPE))
    x = np.load(tmp_path / "x.npy", mmap_mode="r+")

    layer_norm(x, 37, out=x)
    x.flush()

    assert_same_bits(np.load(tmp_path / "x.npy"), layer_norm(noise(SHAPE), 37))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (np.ma.masked_invalid, "masked"),
        (lambda x: torch.from_numpy(x).to_sparse(), "sparse"),
        (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "(?i:nested|jagged)"),
    ],
    ids=["masked", "sparse", "nested"],
)
def test_arrays_that_are_not_dense_are_refused(form, cause):
    with pytest.raises(TypeError, match=f"layer_norm: input .*{cause}"):
        layer_norm(form(noise(SHAPE)), 37)


def test_the_two_kinds_of_array_do_not_mix():
    x, weight = noise(SHAPE), noise(37)

    with pytest.raises(TypeError, match="weight is a Tensor, but must be a NumPy array"):
        layer_norm(x, 37, torch.from_numpy(weight))
    with pytest.raises(TypeError, match="weight is a ndarray, but must be a PyTorch tensor"):
        layer_norm(torch.from_numpy(x), 37, weight)


def test_an_operand_on_another_device_is_refused():
    with pytest.raises(ValueError, match="weight is on device meta"):
        layer_norm(torch.ones(SHAPE), 37, torch.ones(37, device="meta"))


@pytest.mark.parametrize(("form", "cause"), [(read_only, "read-only"), (byte_swapped, "swapped")])
def test_running_statistics_that_cannot_be_updated_in_place_are_refused(form, cause):
    mean, var = noise(37), form(noise(37, mean=9))

    with pytest.raises(ValueError, match=f"running_var is .*{cause}"):
        batch_norm(noise(SHAPE), mean, var, training=True)

    assert_same_bits(mean, noise(37))
