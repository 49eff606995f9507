"""The checksum of an output depends on its bits and their places, and on nothing else."""

import numpy as np
import pytest
import torch

import anynorm
from anynorm._backends import reference
from anynorm._dispatch import call as calls
from anynorm._dispatch.binding import Binding, read_for_kernels
from anynorm._dispatch.checksum import checksum
from anynorm._dispatch.functions import FUNCTIONS
from tests.support import SWEEPS, Backend, assert_same_bits, noise, sweep_case, to_numpy, transposed

CPU = Backend("cpu", "torch")


def by_definition(array):
    flat = np.ravel(array, order="K")
    word_bytes = min(flat.itemsize, 4)
    return reference.checksum(flat.ctypes.data, flat.nbytes // word_bytes, word_bytes)


def with_checksums(backend, fn, given):
    """The output and its checksum, from the forward pass and then from its statistics."""
    arguments = FUNCTIONS[fn.__name__].arguments(**backend.place(given), backend=backend.name)
    request, arrays = read_for_kernels(fn.__name__, arguments)
    binding = Binding(tuple(arguments), tuple(arguments.values()), {}, arrays, backend.name)
    with binding.tracing():
        call = binding.call(*binding.guard_arguments(request))
        found = call.forward(binding.arrays, keep_stats=True, checksum=True)
        specs = call.problem.specs | call.problem.statistics_specs(call.problem.statistics)
        again = call.output_again(found, specs)
    return binding.run(None, "checksums", ((found["y"], found["checksum"]), again))


def assert_right_checksums(backend, fn, given):
    expected = to_numpy(backend.run(fn, **given))
    for y, found in with_checksums(backend, fn, given):
        assert_same_bits(to_numpy(y), expected)
        assert int(found) == int(checksum(y)) == by_definition(to_numpy(y))


@pytest.mark.interpreter
def test_every_back_end_gives_the_checksum_of_its_output(backend):
    assert_right_checksums(backend, *sweep_case("layer", 37, 5))


@pytest.mark.parametrize(
    ("sweep", "dtype"),
    [(sweep, "float32") for sweep in SWEEPS]
    + [("layer", "bfloat16"), ("layer", "float64"), ("batch-last", "bfloat16")],
)
def test_a_kernel_takes_the_checksum_in_any_schedule(small_machine, monkeypatch, sweep, dtype):
    if sweep != "layer-transposed":  # Its output is not stored by vectors.
        monkeypatch.delattr(calls, "checksum_of")
    for lane, run in [(19, 3), (64, 70), (521, 89), (3, 9001), (40_003, 2)]:
        assert_right_checksums(CPU, *sweep_case(sweep, lane, run, dtype))


def test_masked_positions_and_gates_are_in_the_checksum():
    fn, given = sweep_case("layer", 45, 7)
    extra = {"mask": noise((7, 45), seed=1) > 0, "gate": noise((7, 45), seed=2)}
    assert_right_checksums(CPU, fn, given | extra)


def test_the_checksum_of_a_narrowed_or_transposed_output_is_right():
    x = noise((70, 45), "float64")
    given = {"input": x, "normalized_shape": 45}
    assert_right_checksums(CPU, anynorm.layer_norm, given | {"out_dtype": torch.float16})
    assert_right_checksums(CPU, anynorm.layer_norm, given | {"input": transposed(x)})


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_an_array_has_one_checksum_on_any_threads_and_device(set_threads, dtype):
    on_gpu = pytest.importorskip("anynorm._backends.triton.kernels.checksum")
    device = "cuda" if torch.cuda.is_available() and not interprets() else "cpu"
    for size in (0, 1, 31, 32, 33, 20_001, 200_003):
        array = np.frombuffer(np.random.default_rng(size).bytes(8 * size), dtype)[:size].copy()
        tensor, expected = torch.from_numpy(array), by_definition(array)
        for threads in (1, 3):
            set_threads(threads)
            assert checksum(array) == checksum(tensor) == expected
        if size < 100_000:
            assert on_gpu.checksum(tensor.to(device), min(array.itemsize, 4)).item() == expected


def interprets():
    from anynorm._backends.triton.device import INTERPRETED

    return INTERPRETED


def test_views_of_the_same_memory_have_the_same_checksum():
    x = torch.from_numpy(noise((4, 6, 10))).requires_grad_()
    assert checksum(x) == checksum(x.permute(2, 0, 1)) == checksum(x.view(24, 10).T)
    assert checksum(x[:, ::2]) == checksum(x[:, ::2].contiguous()) != checksum(x)


CHANGES = {
    "scaled": lambda x: x * 2,
    "negated": lambda x: -x,
    "made positive": torch.abs,
    "rounded": torch.round,
    "clamped": lambda x: x.clamp(max=x.max() - 0.5),
    "shifted": lambda x: x + 1,
    "zeroed": torch.zeros_like,
    "rolled": lambda x: x.roll(1, -1),
    "rolled by rows": lambda x: x.roll(1, 0),
    "reversed": lambda x: x.flip(-1),
    "rotated": lambda x: torch.cat([-x[:, 32:], x[:, :32]], -1),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_what_a_model_does_to_a_tensor_changes_its_checksum(dtype):
    for seed in range(50):
        x = torch.from_numpy(noise((2, 64), seed=seed)).to(dtype)
        found = {name: checksum(change(x)) for name, change in CHANGES.items()}
        assert len({checksum(x), *found.values()}) == 1 + len(CHANGES), found


def test_no_two_flips_of_a_sign_cancel():
    x, seen = np.ones(200, np.float32), set()
    for first in range(len(x)):
        for second in range(first):
            x[[first, second]] = -1
            seen.add(checksum(x))
            x[[first, second]] = 1
    assert checksum(x) not in seen
    assert len(seen) > 200 * 199 // 2 - 3
