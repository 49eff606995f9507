"""Cutting a case along a reduced axis, and holding the ranks' results to the whole's oracle."""

from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

import anynorm
from anynorm.testing import assert_close
from tests.support import (
    assert_same_bits,
    channels_last,
    dtype_name,
    evaluate,
    noise,
    oracle,
    to_numpy,
)
from tests.support import values as float64

from .processes import on_each

IMAGE, TOKENS = (7, 6, 7, 5), (2, 3, 7)
RUNNING = ("running_mean", "running_var")
# How the 7 positions of the cut axis are dealt out to 2, 3 and 4 ranks.
SHARES = [(4, 3), (1, 0, 6), (0, 3, 1, 3)]


class Case(NamedTuple):
    fn: Any
    axis: int  # Where it is cut.
    arguments: dict[str, Any]
    cut: tuple[str, ...] = ()  # The operands that are cut too. They have the input's rank, or 1.


def cases(dtype="float32", mean=3.0):
    seeds = iter(range(1000))

    def n(*shape, **options):
        return noise(shape, dtype, seed=next(seeds), **options)

    def affine(*shape):
        return {"weight": n(*shape), "bias": n(*shape)}

    def running():
        return {"running_mean": n(6), "running_var": n(6, mean=9)}

    # fmt: off
    return {
        "batch": Case(anynorm.batch_norm, 0, {
            "input": channels_last(n(*IMAGE, mean=mean)), **running(), **affine(6),
            "training": True, "residual": n(*IMAGE), "activation": "silu"}, ("residual",)),
        "features": Case(anynorm.batch_norm, 0, {
            "input": n(7, 6, mean=mean), **running(), "training": True, "momentum": 0.3}),
        "instance": Case(anynorm.instance_norm, 2, {
            "input": n(*IMAGE, mean=mean), **running(), **affine(6), "activation": "leaky_relu",
            "negative_slope": n(6)}),
        "group": Case(anynorm.group_norm, 2, {
            "input": channels_last(n(*IMAGE, mean=mean)), "num_groups": 2, **affine(7, 6),
            "pre_add": n(7, 6, 1, 1), "residual": n(6, 1, 1)}),
        "layer": Case(anynorm.layer_norm, 2, {
            "input": n(*TOKENS, mean=mean), "normalized_shape": (7,), **affine(7),
            "residual": n(*TOKENS)}, ("weight", "bias", "residual")),
        "rms": Case(anynorm.rms_norm, 2, {
            "input": n(*TOKENS, mean=mean), "normalized_shape": (7,), "weight": n(7),
            "weight_offset": 1.0, "pre_add": n(*TOKENS), "return_sum": True},
            ("weight", "pre_add")),
        "standardize": Case(anynorm.standardize, 2, {
            "input": n(*TOKENS, mean=mean), "axes": (0, 1, 2), **affine(3, 1)}),
        "normalize": Case(anynorm.normalize, 2, {
            "input": n(*TOKENS, mean=mean), "dim": 2, "eps": 3.0, "gate": n(*TOKENS),
            "pre_gate": n(3, 1)}, ("gate",)),
    }
    # fmt: on


def masked(case):
    """With NaN in the padding. The first statistics, if there are several, have no value."""
    x = case.arguments["input"].copy(order="K")
    mask = noise(x.shape, seed=50) > -0.5
    if case.fn is anynorm.batch_norm:
        mask[:, 0] = False
    elif case.fn is not anynorm.standardize:
        mask[0] = False
    x[~mask] = np.nan
    return case._replace(
        arguments=case.arguments | {"input": x, "mask": mask}, cut=(*case.cut, "mask")
    )


def shards(case, shares):
    """Each rank's keywords for `evaluate`."""
    whole = case.arguments | _incoming(case)
    found = [dict(whole) for _ in shares]
    for name in {"input", "dy", "dsum", *case.cut} & set(whole):
        pieces = np.split(whole[name], np.cumsum(shares)[:-1], _axis(case, whole[name]))
        for arguments, piece in zip(found, pieces, strict=True):
            arguments[name] = piece
    for arguments, share in zip(found, shares, strict=True):
        if "normalized_shape" in arguments:
            arguments["normalized_shape"] = (share,)
    return found


def evaluate_shard(backend, fn, arguments):
    result = evaluate(backend, fn, **arguments, process_group=dist.group.WORLD)
    count = result.stats.count
    arrays = {name: to_numpy(array) for name, array in result.arrays().items()}
    return arrays | {"count": count if type(count) is int else to_numpy(count)}


def check_shards(backend, cases, shares):
    """Several cases at once, since forming a world takes longer than running one."""
    calls = [[(backend, case.fn, each) for each in shards(case, shares)] for case in cases]
    by_rank = on_each(_evaluate_shards, list(zip(*calls, strict=True)))
    for case, *results in zip(cases, *by_rank, strict=True):
        try:
            compare(case, results)
        except AssertionError as error:
            error.add_note(f"in {case.fn.__name__} with {', '.join(case.arguments)}")
            raise


def _evaluate_shards(*calls):
    return [evaluate_shard(*call) for call in calls]


def compare(case, results):
    truth = oracle.Truth(case.fn.__name__, **case.arguments)
    first, dtype = results[0], dtype_name(case.arguments["input"])
    slack = truth.ratio.max() if dtype == "float64" else 1

    y = np.concatenate([each["y"] for each in results], case.axis)
    assert dtype_name(y) == dtype
    assert_close(y, truth.y.value, scale=truth.y.scale * slack)
    for name, expected in truth.gradients(**_incoming(case)).items():
        parts = [each[f"d{name}"] for each in results]
        if name in ("input", *case.cut):
            gradient = np.concatenate(parts, _axis(case, parts[0]))
        elif parts[0].itemsize == 2:
            continue  # The promise allows one rounding, and each rank's share has had its own.
        else:
            gradient = sum(map(float64, parts)).astype(dtype)
        assert_close(gradient, expected.value, scale=expected.scale * slack, gradient=True)

    for each in results:
        np.testing.assert_array_equal(each["count"], truth.count)
        assert (type(each["count"]) is int) == ("mask" not in case.arguments)
        for name in {"mean", "var", *RUNNING} & set(first):
            assert_same_bits(each[name], first[name], name)
    for name, expected in _running(case, truth).items():
        assert_close(first[name], expected, scale=slack)


def _running(case, truth):
    if "running_mean" not in case.arguments:
        return {}
    momentum, count = case.arguments.get("momentum", 0.1), truth.count + np.zeros_like(truth.mean)
    unbiased = truth.var * count / np.maximum(count - 1, 1)
    expected = {}
    for name, new, least in zip(RUNNING, (truth.mean, unbiased), (1, 2), strict=True):
        old = float64(case.arguments[name])
        average = np.ma.array(new, mask=count < least).reshape(-1, old.size).mean(0)
        expected[name] = (1 - momentum) * old + momentum * np.where(average.mask, old, average.data)
    return expected


def _incoming(case):
    x = case.arguments["input"]
    names = ("dy", "dsum") if case.arguments.get("return_sum") else ("dy",)
    return {name: noise(x.shape, dtype_name(x), seed=70 + i) for i, name in enumerate(names)}


def _axis(case, array):
    return case.axis if array.ndim > 1 else 0
