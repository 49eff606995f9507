"""PyTorch's `module_db` inputs for the nine modules that anynorm has too. None is skipped."""

import pytest
import torch

import anynorm
from tests.torch.convert.common import assert_like_float64, shaken

BATCH_NORMS = [f"BatchNorm{n}d" for n in "123"]
TRACKING = [*BATCH_NORMS, *(f"InstanceNorm{n}d" for n in "123")]
# Only running statistics make eval mode differ.
modes = pytest.mark.parametrize(
    ("name", "training"),
    [(name, True) for name in [*TRACKING, "GroupNorm", "LayerNorm", "RMSNorm"]]
    + [(name, False) for name in TRACKING],
)

# A module has no `backend=`: its device decides.
pytestmark = [pytest.mark.only("torch"), pytest.mark.only("cpu", "triton")]


def entries(make, info, backend, dtype, training=True):
    torch.manual_seed(0)
    found = make(info, device=backend.device, dtype=dtype, requires_grad=False, training=training)
    assert found
    return found


def build(library, name, entry):
    arguments = entry.constructor_input
    return getattr(library, name)(*arguments.args, **arguments.kwargs)


def cases(module_db, name, backend, dtype, training):
    """Our module, the stock one in the same state, and the input."""
    info = module_db[f"nn.{name}"]
    for entry in entries(info.module_inputs_func, info, backend, dtype, training):
        stock, ours = shaken(build(torch.nn, name, entry)), build(anynorm.nn, name, entry)
        ours.load_state_dict(stock.state_dict())
        (x,) = entry.forward_input.args
        yield *(each.to(x).train(training) for each in (ours, stock)), x


@modes
def test_a_module_has_the_stock_ones_float64_results(backend, module_db, name, training):
    for ours, stock, x in cases(module_db, name, backend, torch.float32, training):
        assert_like_float64(ours, stock, x, steps=2)


@modes
@pytest.mark.slow
def test_a_module_passes_gradcheck_and_gradgradcheck(backend, module_db, name, training):
    for ours, _, x in cases(module_db, name, backend, torch.float64, training):
        parameters = dict(ours.named_parameters())

        def function(x, *tensors, ours=ours, names=tuple(parameters)):
            return torch.func.functional_call(ours, dict(zip(names, tensors, strict=True)), x)

        tensors = [x.requires_grad_(), *parameters.values()]
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("name", [*BATCH_NORMS, "GroupNorm"])  # The others list no errors.
def test_what_the_stock_module_refuses_is_refused(backend, module_db, name):
    info = module_db[f"nn.{name}"]
    for error in entries(info.module_error_inputs_func, info, backend, torch.float32):
        entry = error.module_error_input
        with pytest.raises(error.error_type, match=r"eps=|divisible"):
            build(anynorm.nn, name, entry).to(backend.device)(*entry.forward_input.args)
