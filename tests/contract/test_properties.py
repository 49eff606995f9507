"""Random ranks, axes, strides, dtypes and options, against the oracle."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from anynorm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm, standardize
from tests.support import (
    DTYPES,
    check,
    cropped,
    every_other,
    expanded,
    noise,
    oracle,
    overlapping,
    permuted,
    unaligned,
)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def shapes(least):
    sizes = st.lists(st.sampled_from([2, 3, 1, 4, 6, 17]), min_size=least, max_size=5)
    return sizes.map(tuple).filter(lambda shape: np.prod(shape) < 20_000)


@st.composite
def arrays(draw, shape, dtypes, **options):
    dtype, number = draw(dtypes), draw(st.integers(0, 99))
    x = (
        noise(shape, seed=number) < 0.5
        if dtype == "bool"
        else noise(shape, dtype, seed=number, **options)
    )
    order = draw(st.permutations(range(len(shape))))
    gaps = draw(st.sampled_from([None, None, None, cropped, every_other, expanded, overlapping]))
    x = (
        permuted(x, order)
        if gaps is None
        else gaps(x.transpose(order)).transpose(np.argsort(order))
    )
    x = np.flip(x, draw(st.sampled_from([(), (), (), *range(len(shape))])))
    return unaligned(x) if draw(st.sampled_from([False, False, False, True])) else x


@st.composite
def broadcast_shapes(draw, shape):
    return tuple(draw(st.sampled_from([size, 1])) for size in shape)


@st.composite
def definitions(draw):
    """A function, its own arguments, and the shapes of its input and parameters."""
    fn = draw(
        st.sampled_from([standardize, layer_norm, rms_norm, group_norm, instance_norm, batch_norm])
    )
    if fn is standardize:
        shape = draw(shapes(1))
        axes = tuple(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
        own = {"axes": axes, "center": draw(st.booleans())}
        return fn, own, shape, draw(broadcast_shapes(shape))
    if fn in (layer_norm, rms_norm):
        shape = draw(shapes(1))
        trailing = shape[draw(st.integers(0, len(shape) - 1)) :]
        return fn, {"normalized_shape": trailing}, shape, trailing
    # Training needs two values per statistic, which an axis of 5 at the end gives.
    shape = (*draw(shapes(2))[:4], 5)
    axis = draw(st.integers(1, len(shape) - 2))
    own, channels = {"channel_axis": axis}, shape[axis]
    if fn is group_norm:
        own["num_groups"] = draw(st.sampled_from([g for g in range(1, 18) if channels % g == 0]))
    if fn is batch_norm:
        own |= {"running_mean": None, "running_var": None, "training": True}
    return fn, own, shape, (channels,)


@st.composite
def cases(draw, fused):
    fn, case, shape, parameters = draw(definitions())
    dtypes = st.sampled_from(list(DTYPES) if fused else ["float32"])
    case["input"] = draw(arrays(shape, dtypes, mean=draw(st.sampled_from([0, 3, 1000]))))
    names = ["weight"] if fn is rms_norm else ["weight", "bias"]
    operands = dict.fromkeys(names, parameters)
    if fused:
        added = st.one_of(st.just(shape), broadcast_shapes(shape))
        operands |= {"residual": draw(added), "pre_add": draw(added), "gate": draw(added)}
        operands = {name: size for name, size in operands.items() if draw(st.booleans())}
        # Beside a `pre_add`, the sum is rounded, and a tie may go either way.
        if "pre_add" not in operands and draw(st.booleans()):
            operands["pre_gate"] = draw(added)
        case["activation"] = draw(st.sampled_from([None, *oracle.ACTIVATIONS]))
        case["out_dtype"] = draw(st.one_of(st.none(), dtypes))
        case["return_sum"] = draw(st.booleans())
        case["weight_offset"] = draw(st.sampled_from([0.0, 1.0])) * ("weight" in operands)
        if draw(st.booleans()):
            case["mask"] = draw(arrays(draw(added), st.just("bool")))
    else:
        case["dy"] = draw(arrays(shape, dtypes))
    case |= {name: draw(arrays(size, dtypes)) for name, size in operands.items()}
    # The bounds are for the gated input as it is computed, and the oracle's is exact. A large mean
    # magnifies the difference, so test_gates.py tests that case against the computed one.
    if "pre_gate" in case and oracle.Truth(fn.__name__, **case).ratio.max() > 4:
        del case["pre_gate"]
    return fn, case


# Tensors have no negative strides, so NumPy arrays cover more.
@pytest.mark.only("numpy")
@pytest.mark.only("cpu")
@examples(100)
@given(case=cases(fused=False))
def test_any_rank_axes_and_strides_are_right(backend, case):
    fn, arguments = case

    check(backend, fn, **arguments)


# Nearly every example compiles two kernels of its own, so the long run is in the slow set.
@pytest.mark.only("torch")
@pytest.mark.only("cpu", "reference")
@examples(15)
@given(case=cases(fused=True))
def test_any_dtypes_and_options_are_right(backend, case):
    fn, arguments = case

    check(backend, fn, **arguments)


# On a GPU every example compiles, so they come in parts that processes can share.
@pytest.mark.only("triton")
@pytest.mark.parametrize(
    ("fused", "part"), [*((False, k) for k in range(25)), *((True, k) for k in range(5))]
)
def test_any_case_is_right_on_a_device(backend, fused, part):
    @seed(part)
    @examples(6)
    @given(case=cases(fused))
    def run(case):
        fn, arguments = case
        check(backend, fn, **arguments)

    run()


@pytest.mark.slow
@pytest.mark.only("numpy", "triton")
@pytest.mark.parametrize(("fused", "count"), [(False, 2000), (True, 400)])
def test_many_more_cases_are_right(backend, fused, count):
    @examples(count)
    @given(case=cases(fused))
    def run(case):
        fn, arguments = case
        check(backend, fn, **arguments)

    run()


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.only("triton")
@examples(100)
@given(case=cases(fused=True))
def test_the_interpreter_takes_any_dtypes_and_options_too(backend, case):
    fn, arguments = case

    check(backend, fn, **arguments)
