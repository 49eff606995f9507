"""PyTorch's OpInfo samples for the five functions that it shares with anynorm.

No sample is skipped. Two kinds are refused by design, and the tests demand that: a negative eps
(the sample then runs with its absolute value), and batch norm of an input with no channel axis,
which PyTorch lets through only because it is empty.
"""

import inspect

import pytest
import torch
from torch.nn import functional as F

from anynorm import batch_norm, group_norm, rms_norm
from anynorm.testing import assert_close
from tests.support import NORMS, check, on_kernels, to_numpy
from tests.support.arrays import is_array

pytestmark = pytest.mark.only("torch")
functions = pytest.mark.parametrize("fn", NORMS[:5])


def keywords(fn, sample):
    positional = (sample.input, *sample.args)
    return dict(zip(inspect.signature(fn).parameters, positional, strict=False)) | sample.kwargs


def converted(given, convert):
    return {name: convert(v) if is_array(v) else v for name, v in given.items()}


def samples(op_db, fn, dtype):
    """The keywords of each sample, in NumPy arrays. The reference inputs include the plain ones."""
    op = op_db[f"nn.functional.{fn.__name__}"]
    found = list(op.reference_inputs("cpu", getattr(torch, dtype)))
    assert len(found) >= 6
    for sample in found:
        given = converted(keywords(fn, sample), to_numpy)
        if given.get("eps", 0) < 0:
            with pytest.raises(ValueError, match="must not be negative"):
                fn(**given)
            given["eps"] *= -1
        if fn is batch_norm and given["input"].shape == (0,):
            with pytest.raises(ValueError, match=r"input has shape \(0,\)"):
                fn(**given)
        else:
            yield given


@functions
@pytest.mark.interpreter(slow=True)
@pytest.mark.parametrize(
    "dtype",
    # Each dtype compiles kernels of its own.
    ["float32", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bfloat16", "float16"))],
)
def test_the_samples_keep_the_promise(backend, op_db, fn, dtype):
    for given in samples(op_db, fn, dtype):
        check(backend, fn, **given)


@functions
@pytest.mark.interpreter(slow=True)
def test_the_samples_give_pytorchs_output_and_running_statistics_in_float64(backend, op_db, fn):
    for given in samples(op_db, fn, "float64"):
        ours, theirs = backend.place(given), converted(given, torch.tensor)

        y, _ = backend(fn, **ours, return_stats=True)

        assert_close(y, getattr(F, fn.__name__)(**theirs), scale=81.0)  # Values lie within 9.
        for name in ("running_mean", "running_var"):
            if given.get(name) is not None:
                assert_close(ours[name], theirs[name], scale=81.0)


@on_kernels
@functions
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # PyTorch's own use of it.
@pytest.mark.slow
def test_the_samples_pass_gradcheck_and_gradgradcheck(backend, op_db, fn):
    for given in map(backend.place, samples(op_db, fn, "float64")):
        names = [name for name in ("input", "weight", "bias") if given.get(name) is not None]

        def function(*tensors, given=given, names=names):
            return backend(fn, **given | dict(zip(names, tensors, strict=True)))

        tensors = [given[name].requires_grad_() for name in names]
        assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(
            function, tensors, check_fwd_over_rev=True, fast_mode=True
        )


@pytest.mark.parametrize("fn", [group_norm, rms_norm])  # The others list no errors.
def test_what_pytorch_refuses_is_refused(backend, op_db, fn):
    errors = list(op_db[f"nn.functional.{fn.__name__}"].error_inputs(backend.device))

    assert errors
    for error in errors:
        # PyTorch raises RuntimeError.
        with pytest.raises(ValueError, match=f"^{fn.__name__}: "):
            backend(fn, **keywords(fn, error.sample_input))
