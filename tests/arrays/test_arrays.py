"""Arrays as users have them give the clean array's result, or an error that names the cause."""

import numpy as np
import pytest
import torch

from anynorm import backward, batch_norm, layer_norm, prepare
from tests.support import assert_same_bits, fortran, noise, to_numpy, unaligned

SHAPE = (5, 37)
OPERANDS = {"input": noise(SHAPE), "weight": noise(37, seed=1), "residual": noise(SHAPE, seed=2)}


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def byte_swapped(x):
    return x.byteswap().view(x.dtype.newbyteorder())


def field_of_a_record(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def subclass(x):
    """One that takes no part in NumPy's arithmetic, as arrays with units may not."""
    return x.view(type("Image", (np.ndarray,), {"__array_ufunc__": None}))


def parameter(x):
    return torch.nn.Parameter(torch.tensor(x))


def unaligned_tensor(x):
    return torch.from_numpy(unaligned(x))


def negated_view(x):
    return torch.complex(torch.tensor(x), torch.tensor(-x)).conj().imag


def dense_negated_view(x):
    """Only a flag tells it from a clean tensor."""
    return torch._neg_view(torch.tensor(-x))


def clean_like(array, x):
    return torch.tensor(x) if isinstance(array, torch.Tensor) else x.copy()


@pytest.mark.parametrize("name", [*OPERANDS, "grad_output"])
@pytest.mark.parametrize(
    "form",
    [
        *(read_only, byte_swapped, unaligned, field_of_a_record, subclass),
        *(parameter, unaligned_tensor, negated_view, dense_negated_view),
    ],
)
def test_an_unusual_array_gives_the_clean_arrays_bits(form, name):
    def run(grad_output, **operands):
        grads = backward(layer_norm, grad_output, normalized_shape=37, **operands)
        return layer_norm(normalized_shape=37, **operands), grads.input, grads.weight

    values = OPERANDS | {"grad_output": noise(SHAPE, seed=9)}
    unusual = form(values[name])
    clean = {key: clean_like(unusual, x) for key, x in values.items()}
    # The clean call comes first, so that there is a cached one to be mistaken for.
    expected = run(**clean)

    for pair in zip(run(**clean | {name: unusual}), expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
@pytest.mark.parametrize("form", [byte_swapped, unaligned])
def test_every_dtype_may_be_byte_swapped_or_unaligned(form, dtype):
    x, weight = noise(SHAPE, dtype), noise(37, dtype, seed=1)

    assert_same_bits(layer_norm(form(x), 37, form(weight)), layer_norm(x, 37, weight))


@pytest.mark.parametrize("layout", [np.ascontiguousarray, fortran])
def test_a_memory_mapped_file_is_read_and_written_in_place(tmp_path, layout):
    x, path = layout(noise(SHAPE)), tmp_path / "x.npy"
    np.save(path, x)

    assert_same_bits(layer_norm(np.load(path, mmap_mode="r"), 37), layer_norm(x, 37))

    mapped = np.load(path, mmap_mode="r+")
    layer_norm(mapped, 37, out=mapped)
    mapped.flush()

    assert_same_bits(np.load(path), layer_norm(x, 37, out=x))


def test_writing_to_a_copy_on_write_tensor_leaves_its_source_alone():
    source = torch.tensor(noise(SHAPE))

    layer_norm(source, 37, out=source._lazy_clone())

    assert_same_bits(source, noise(SHAPE))


def nested(layout):
    return lambda x: torch.nested.nested_tensor(list(x.reshape(1, *x.shape)), layout=layout)


# The kind of the other operands, what is done to one, and the cause that the error must name.
REFUSED = {
    "list": (np.array, np.ndarray.tolist, "is a list"),
    "buffer": (np.array, memoryview, "is a memoryview"),
    "image": (np.array, lambda x: x.astype(np.uint8), "dtype uint8"),
    "objects": (np.array, lambda x: x.astype(object), "dtype object"),
    "masked": (np.array, np.ma.masked_invalid, "masked"),
    "tensor-list": (torch.tensor, torch.Tensor.tolist, "is a list"),
    "tensor-image": (torch.tensor, torch.Tensor.int, "dtype torch.int32"),
    "complex": (torch.tensor, torch.Tensor.cfloat, "dtype torch.complex64"),
    "sparse": (torch.tensor, torch.Tensor.to_sparse, "sparse"),
    "compressed": (torch.tensor, lambda x: x.reshape(-1, 37).to_sparse_csr(), "sparse"),
    "nested": (torch.tensor, nested(torch.strided), "nested"),
    "jagged": (torch.tensor, nested(torch.jagged), "(?i:nested|jagged)"),
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta):UserWarning", "ignore:invalid value")
@pytest.mark.parametrize("name", [*OPERANDS, "running_var", "out"])
@pytest.mark.parametrize(("kind", "form", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_is_no_dense_float_array_is_refused_and_nothing_is_written(kind, form, cause, name):
    written = {"running_mean": noise(37), "running_var": noise(37, mean=9), "out": noise(SHAPE)}
    given = {key: kind(x) for key, x in (OPERANDS | written).items()}
    prepared = prepare(batch_norm, **given, training=True)
    batch_norm(**given, training=True)
    before = {key: to_numpy(given[key]).copy() for key in written}
    wrong = given | {name: form(given[name])}

    for call in (lambda: batch_norm(**wrong, training=True), lambda: prepared(**wrong)):
        with pytest.raises(TypeError, match=f"batch_norm: {name} .*{cause}"):
            call()

    for key, array in before.items():
        assert_same_bits(given[key], array)


def test_the_two_kinds_of_array_do_not_mix():
    x, weight = noise(SHAPE), noise(37)

    with pytest.raises(TypeError, match="weight is a Tensor, but must be a NumPy array"):
        layer_norm(x, 37, torch.from_numpy(weight))
    with pytest.raises(TypeError, match="weight is a ndarray, but must be a PyTorch tensor"):
        layer_norm(torch.from_numpy(x), 37, weight)


@pytest.mark.parametrize(
    ("name", "form", "cause"),
    [
        *((name, read_only, "is read-only") for name in ("out", "running_var")),
        *((name, byte_swapped, "is byte-swapped") for name in ("out", "running_var")),
        *((name, dense_negated_view, "is .*negated") for name in ("out", "running_var")),
        *(
            (name, lambda x: torch.tensor(x, device="meta"), "is on device meta")
            for name in ("weight", "out", "running_var")
        ),
    ],
)
def test_what_cannot_be_written_or_lies_elsewhere_is_refused(name, form, cause):
    written = {"running_mean": noise(37), "running_var": noise(37, mean=9), "out": noise(SHAPE)}
    wrong = form((OPERANDS | written)[name])
    given = {key: clean_like(wrong, x) for key, x in (OPERANDS | written).items()}

    with pytest.raises(ValueError, match=f"batch_norm: {name} {cause}"):
        batch_norm(**given | {name: wrong}, training=True)

    for key, before in written.items():
        assert_same_bits(given[key], before)


def test_an_overlapping_out_leaves_the_running_statistics_alone(backend):
    memory, mean, var = backend.place((noise((6, 37)), noise(37), noise(37, mean=9)))

    with pytest.raises(ValueError, match="out overlaps"):
        backend(batch_norm, memory[:5], mean, var, training=True, out=memory[1:])

    assert_same_bits(mean, noise(37))
    assert_same_bits(var, noise(37, mean=9))
