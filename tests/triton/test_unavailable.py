"""Where Triton cannot work, norms on a GPU run stock operators, and say why once.

CPU tensors stand for a GPU's, and the card and Triton's driver are mocks.
"""

import contextlib
import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from torch import nn
from torch.nn import functional as F

import anynorm
from anynorm import _backends
from anynorm._backends.triton import device
from anynorm._cli import main
from tests.torch.convert.common import converted, noise, shaken, step

from .test_compile import run

X = noise(4, 6, 5, 7)


def forget():
    _backends.why_no_gpu_kernels.cache_clear()
    _backends._warn_once.cache_clear()


@pytest.fixture
def gpu(monkeypatch, fresh_calls):
    """A card on which all is well. It notes the kernels that are loaded, and can run none."""
    card = SimpleNamespace(capability=(9, 0), loaded=[])
    monkeypatch.setitem(_backends._DEFAULTS, "cpu", "triton")
    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setattr(device, "_load", lambda *arguments: card.loaded.append(arguments))
    # Only anynorm's check sees the card. PyTorch's compiler would try to use it.
    cuda = SimpleNamespace(
        is_available=lambda: True,
        get_device_capability=lambda index: card.capability,
        get_device_name=lambda index: "A mock card",
    )
    card.torch = SimpleNamespace(cuda=cuda, version=SimpleNamespace(hip=None))
    monkeypatch.setattr("anynorm._backends.triton.availability.torch", card.torch)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("CC", sys.executable)  # It is only looked for.
    forget()
    yield card
    forget()


def failing(error):
    def load(*arguments):
        raise error

    return load


def no_triton(monkeypatch, card):
    monkeypatch.setitem(sys.modules, "triton", None)
    return "Triton is not installed"


def old_triton(monkeypatch, card):
    monkeypatch.setattr(triton, "__version__", "3.1.0+git5fe38ffd")
    return "Triton 3.1.0+git5fe38ffd is older than 3.3"


def old_card(monkeypatch, card):
    card.capability = (7, 5)
    return "A mock card has compute capability 7.5, but Triton needs 8.0"


def no_compiler(monkeypatch, card):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    return "Triton finds no C compiler"


def no_headers(monkeypatch, card):
    monkeypatch.setattr(device, "_load", failing(subprocess.CalledProcessError(1, "gcc")))
    return "Triton cannot build its launcher, which needs a C compiler, Python's headers"


def unknown_card(monkeypatch, card):
    monkeypatch.setattr(device, "_load", failing(RuntimeError("'sm_130' is\nnot defined")))
    return "cannot load a kernel on A mock card (RuntimeError: 'sm_130' is not defined)"


@pytest.fixture
def stock():
    return shaken(
        nn.Sequential(
            *(nn.BatchNorm2d(6), nn.ReLU(), nn.InstanceNorm2d(6), nn.GroupNorm(2, 6), nn.SiLU()),
            *(nn.LayerNorm(7), nn.RMSNorm(7)),
        )
    )


@contextlib.contextmanager
def warns_once(reason):
    with pytest.warns(RuntimeWarning) as caught:
        yield
    (message,) = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert message.startswith("anynorm runs stock operators on the GPU") and reason in message


def assert_same_step(ours, stock):
    torch.testing.assert_close(step(ours, X), step(stock, X), rtol=0, atol=0)


@pytest.mark.parametrize(
    "lack", [no_triton, old_triton, old_card, no_compiler, no_headers, unknown_card]
)
def test_a_converted_model_is_the_stock_one_and_tells_why(gpu, monkeypatch, stock, lack):
    reason, ours = lack(monkeypatch, gpu), converted(stock)

    with warns_once(reason):
        for _ in range(3):
            assert_same_step(ours, stock)

    assert anynorm.report(ours).count(reason) == 5 and "ran on triton" not in anynorm.report(ours)


@pytest.mark.parametrize("converts", [False, True])
def test_the_back_end_leaves_the_norms(gpu, monkeypatch, stock, converts):
    reason = old_card(monkeypatch, gpu)
    model = converted(stock) if converts else copy.deepcopy(stock)
    ours = torch.compile(model, backend="anynorm", fullgraph=True, options={"recompute": True})

    with warns_once(reason):
        assert_same_step(ours, stock)

    assert "fused: 0\nleft: 5" in anynorm.report(ours) and reason in anynorm.report(ours)


def test_recompute_keeps_the_outputs(gpu, monkeypatch, stock):
    with warns_once(no_triton(monkeypatch, gpu)):
        assert_same_step(anynorm.convert(copy.deepcopy(stock), recompute=True), stock)


def test_a_mask_still_counts(gpu, monkeypatch):
    reason, ours = no_triton(monkeypatch, gpu), converted(nn.GroupNorm(2, 6))

    with warns_once(reason), anynorm.masked(ours, (torch.arange(7) < 4).expand(4, 5, 7)):
        y = ours(X)

    torch.testing.assert_close(y, F.pad(F.group_norm(X[..., :4].double(), 2).float(), (0, 3)))
    assert f"ran on composite: {reason}" in anynorm.report(ours)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_function_runs_stock_operators(gpu, monkeypatch, compiles):
    def ours(x):
        return anynorm.group_norm(x, 2, residual=X, activation="silu")

    with warns_once(old_card(monkeypatch, gpu)):
        y = (torch.compile(ours, backend="eager", fullgraph=True) if compiles else ours)(X)

    assert torch.equal(y, F.silu(F.group_norm(X, 2) + X))


def test_what_needs_a_kernel_gives_the_reason(gpu, monkeypatch):
    reason = no_compiler(monkeypatch, gpu)

    with warns_once(reason), pytest.raises(ValueError, match=f"no kernel can run, since {reason}"):
        anynorm.backward(anynorm.group_norm, X, X, 2)


def test_a_broken_installation_is_a_reason_too(gpu, monkeypatch, tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so: invalid ELF header')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton")

    reason = _backends.why_no_gpu_kernels(torch.device("cuda", 0))

    assert reason == "Triton cannot be imported (OSError: libtriton.so: invalid ELF header)"


def test_each_card_is_tried_once_and_an_amd_one_has_no_least_capability(gpu):
    gpu.torch.version.hip, gpu.capability = "6.4", (1, 0)

    reasons = [_backends.missing_backend(torch.device("cuda", i), None) for i in (0, 1, 1, 0)]

    assert reasons == [None] * 4 and [index for _, index, _ in gpu.loaded] == [0, 1]


def test_info_gives_the_reason(gpu, monkeypatch, capsys):
    reason = no_compiler(monkeypatch, gpu)
    for name, function in (vars(gpu.torch.cuda) | {"device_count": lambda: 1}).items():
        monkeypatch.setattr(torch.cuda, name, function)

    main(["info"])

    assert f"A mock card: no kernel can run, since {reason}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_trial_kernel_compiles_for_both_makers():
    program = (
        "import os; os.environ['TRITON_INTERPRET'] = '0'\n"
        "from triton.backends.compiler import GPUTarget\n"
        "from anynorm._backends.triton import device\n"
        "for target in GPUTarget('cuda', 80, 32), GPUTarget('hip', 'gfx942', 64):\n"
        "    print(device.compile_for(device._TRIAL, target).name)"
    )

    assert run(sys.executable, "-c", program).split() == ["anynorm_trial"] * 2
