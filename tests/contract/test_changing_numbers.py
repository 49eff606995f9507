"""Numbers that change on every step, such as an annealed constant, run in flat memory."""

import itertools

import numpy as np
import pytest
import torch

import anynorm
from anynorm import layer_norm
from anynorm._dispatch import cache
from tests.support import Backend, noise, values


def swish(beta):
    return lambda z, m: z * m.sigmoid(beta * z)


def compiled_kernels(backend):
    if backend.name == "triton":
        from anynorm._backends.triton.device import _function as compiled
    else:
        from anynorm._backends.cpu.store.compiled import kernel as compiled
    return compiled.cache_info().currsize


def routines():
    return sum(map(len, cache._ENTRIES.values()))


def in_float64(x, gate, beta):
    z = torch.nn.functional.layer_norm(x.double(), x.shape[-1:])
    return z * torch.sigmoid(beta * z) * gate * torch.sigmoid((beta + 1) * gate.double())


def gated_swish(backend, x, gate, beta):
    options = {"activation": swish(beta), "gate": gate, "gate_activation": swish(beta + 1)}
    return backend(layer_norm, x, x.shape[-1], **options)


@pytest.mark.interpreter
def test_an_annealed_constant_needs_no_new_kernel_or_routine(backend, fresh_calls):
    x, gate, counts = noise((3, 20)), noise((3, 20), seed=1), set()
    for beta in (1.0, 1.25, -0.3, 2.0):
        y = gated_swish(backend, *backend.place((x, gate)), beta)

        expected = in_float64(torch.from_numpy(x), torch.from_numpy(gate), beta)
        np.testing.assert_allclose(values(y), expected, atol=1e-5)
        counts.add((compiled_kernels(backend), routines()))
    assert len(counts) == 1


@pytest.mark.interpreter
@pytest.mark.only("torch")
@pytest.mark.parametrize("way", ["plain", "recomputed", "twice differentiable"])
def test_backward_has_the_constants_of_its_own_forward(backend, way):
    x, gate = (backend.array(noise((3, 20), seed=seed)).requires_grad_() for seed in (0, 1))
    betas = (0.5, 1.5, 3.0)
    with anynorm.recompute() if way == "recomputed" else torch.enable_grad():
        losses = [gated_swish(backend, x, gate, beta).square().sum() for beta in betas]

    for beta, loss in zip(betas, losses, strict=True):
        found = torch.autograd.grad(loss, (x, gate), create_graph=way == "twice differentiable")
        expected = torch.autograd.grad(in_float64(x, gate, beta).square().sum(), (x, gate))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_compiled_autograd_has_the_constants_of_each_forward():
    x, gate = torch.from_numpy(noise((3, 20))).requires_grad_(), torch.from_numpy(noise((3, 20)))
    with torch._dynamo.config.patch(compiled_autograd=True):
        run_backward = torch.compile(lambda loss: loss.backward(), backend="eager")
        for beta in (0.5, 3.0):
            x.grad = None
            run_backward(gated_swish(Backend("cpu", "torch"), x, gate, beta).sum())

            (expected,) = torch.autograd.grad(in_float64(x, gate, beta).sum(), x)
            torch.testing.assert_close(x.grad, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.interpreter
def test_a_prepared_call_follows_a_changing_constant(backend):
    x, factor = backend.array(np.float32([[-1, 1]])), [2.0]
    call = backend(anynorm.prepare, layer_norm, x, 2, eps=0, activation=lambda z, m: z * factor[0])

    for factor[0] in (2.0, 3.0):
        np.testing.assert_allclose(values(call(x)), [[-factor[0], factor[0]]], rtol=1e-6)


@pytest.mark.interpreter
def test_the_side_of_a_kink_follows_the_constants_of_each_call(backend):
    x, zeros = np.float32([[0, 1]]), np.zeros(2, np.float32)
    for slope in (0.25, 4.0, -0.5):
        options = {"activation": lambda z, m, slope=slope: m.maximum(slope * z, z)}
        found = backend.run(anynorm.backward, layer_norm, x * 0 + 1, x, 2, zeros, zeros, **options)

        assert values(found.bias).tolist() == [min(slope, 1)] * 2


def test_a_constant_that_grows_beyond_float32_is_refused_then(backend):
    x = noise((2, 4))
    backend.run(layer_norm, x, 4, activation=swish(1e38))

    with pytest.raises(ValueError, match=r"constant 1e\+39"):
        backend.run(layer_norm, x, 4, activation=swish(1e39))
    for beta in (1e39, -1e39):
        y = backend.run(layer_norm, np.float64([[-1, 1]]), 2, eps=0, activation=swish(beta))
        assert values(y).tolist() == [[0, 1] if beta > 0 else [-1, 0]]


def test_a_function_that_gives_another_formula_each_time_runs_one_of_them(backend):
    turns = itertools.cycle([lambda z: 2 * z + 3, lambda z: z + 5, lambda z: z])
    for _ in range(4):
        x = np.float32([[-1, 1]])
        y = backend.run(layer_norm, x, 2, eps=0, activation=lambda z, m: next(turns)(z))

        assert values(y).tolist() in ([[1, 5]], [[4, 6]], [[-1, 1]])


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("keyword", "options"),
    [
        ("eps", {}),
        ("negative_slope", {"activation": "leaky_relu"}),
        ("weight_offset", {}),
        ("out_scale", {"out_dtype": "int8"}),
    ],
)
def test_a_changing_option_compiles_nothing_and_keeps_a_bounded_cache(
    backend, fresh_calls, monkeypatch, keyword, options
):
    monkeypatch.setattr(cache, "ENTRIES_PER_KEY", 2)
    x, weight, counts = noise((3, 20)), noise((20,), seed=1), set()
    for number in (0.1, 0.2, 0.3, 0.4):
        backend.run(layer_norm, x, 20, weight, **options, **{keyword: number})
        counts.add(compiled_kernels(backend))

    assert len(counts) == 1
    assert routines() == 2
