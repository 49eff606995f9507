"""The planner alone, on integers."""

import itertools
from math import prod

import pytest

from anynorm._plan import planner
from anynorm._plan.loops import Kinds, coalesce
from anynorm._plan.problem import Problem
from anynorm._plan.request import Request
from anynorm._plan.spec import TensorSpec, dense

SHAPE = (2, 12, 5, 7)
FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)
BATCH, INSTANCE = Request("batch_norm"), Request("instance_norm")


def group(groups):
    return Request("group_norm", num_groups=groups)


def layer(size):
    return Request("layer_norm", normalized_shape=(size,))


def merged(spec, reduced, varying=(), others=()):
    kinds = Kinds(spec.shape, reduced, varying, ())
    return coalesce(spec.order, kinds, [spec.steps, *others])


def test_neighbours_of_one_kind_merge():
    assert merged(dense(SHAPE, "float32"), reduced=(2, 3)) == [(0, 1), (2, 3)]


def test_axes_merge_in_memory_order():
    assert merged(dense(SHAPE, "float32", LAST), reduced=(0, 2, 3)) == [(0, 2, 3), (1,)]


def test_an_axis_with_weights_does_not_merge_with_one_without():
    assert merged(dense(SHAPE, "float32"), reduced=(1, 2, 3), varying=(1,)) == [(0,), (1,), (2, 3)]


def test_a_gap_in_any_operand_keeps_axes_apart():
    padded = (480, 40, 8, 1)

    assert merged(dense(SHAPE, "float32"), (2, 3), others=[padded]) == [(0, 1), (2,), (3,)]


def test_axes_of_size_one_vanish_whatever_their_strides():
    assert merged(TensorSpec((3, 1, 5), (5, 2, 1), "float32"), reduced=(0, 2)) == [(0, 2)]


def plan_of(norm, x, weight=None):
    specs = {"x": x} | ({} if weight is None else {"weight": dense(weight, "float32")})
    return planner.plan(Problem(norm, specs).forward(keep_stats=True))


@pytest.mark.parametrize(
    ("norm", "order", "weight", "expected"),
    [
        (layer(7), FIRST, (7,), ("rows", 120, 1, 7, 1)),
        (layer(7), FIRST, (2, 1, 1, 7), ("rows", 120, 1, 7, 1)),
        (INSTANCE, FIRST, (12,), ("rows", 24, 1, 35, 1)),
        (group(4), FIRST, (12,), ("rows", 8, 3, 35, 1)),
        (BATCH, FIRST, (12,), ("rows", 12, 2, 35, 1)),
        (BATCH, LAST, (12,), ("columns", 1, 70, 12, 1)),
        (INSTANCE, LAST, (12,), ("columns", 2, 35, 12, 1)),
        (group(4), LAST, (12,), ("columns", 2, 35, 4, 3)),
        (Request("standardize", axes=(1,)), FIRST, (12, 1, 1), ("columns", 2, 12, 35, 1)),
    ],
)
def test_each_norm_has_its_canonical_loops(norm, order, weight, expected):
    plan = plan_of(norm, dense(SHAPE, "float32", order), weight)

    outer = prod(loop.size for loop in plan.outer)
    assert (plan.key.sweep, outer, plan.run.size, plan.lane.size, plan.fold.size) == expected
    assert not plan.copies


def problem_of(norm, order=FIRST, spread=False, shape=SHAPE, **operands):
    specs = {"x": dense(shape, "float32", order)} | operands
    return Problem(norm._replace(is_tile=spread), specs)


def sizes(plan):
    return plan.key.sweep, plan.run.size, plan.lane.size, plan.fold.size


CHANNEL_NORMS = [BATCH, INSTANCE, group(4)]
WEIGHT = dense((12,), "float32")


@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize("norm", CHANNEL_NORMS)
@pytest.mark.parametrize("shape", [(2, 1, 5, 7), (2, 1, 1, 1), (2, 1, 1, 7), (12, 1, 1), SHAPE])
def test_a_mask_is_all_that_a_mask_can_get_copied(norm, order, shape):
    mask = dense(shape, "bool", order if len(shape) == 4 else None)

    plan = planner.plan(problem_of(norm, order, weight=WEIGHT, mask=mask).forward(keep_stats=True))

    assert all(copy.name == "mask" and copy.spec.size == 2 * 5 * 7 for copy in plan.copies)


@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize("norm", CHANNEL_NORMS)
def test_a_mask_over_pixels_changes_no_loop_and_is_read_in_place(norm, order):
    plain, masked = (
        planner.plan(problem_of(norm, order, weight=WEIGHT, **more).forward(keep_stats=True))
        for more in ({}, {"mask": dense((2, 1, 5, 7), "bool")})
    )

    assert sizes(masked) == sizes(plain)
    assert not masked.copies
    assert ("mask", "bool", "vector" if order == FIRST else "uniform") in masked.key.operands


def test_a_mask_splits_a_loop_rather_than_be_expanded():
    problem = problem_of(group(1), mask=dense((2, 1, 5, 7), "bool"))

    plan = planner.plan(problem.forward(keep_stats=False))

    assert sizes(plan) == ("rows", 12, 35, 1)
    assert not plan.copies


@pytest.mark.parametrize("order", [FIRST, LAST, (3, 1, 0, 2)])
@pytest.mark.parametrize("norm", [*CHANNEL_NORMS, Request("rms_norm", normalized_shape=(5, 7))])
def test_the_parts_of_a_call_across_ranks_take_the_same_loops(norm, order):
    problem = problem_of(norm, order, spread=True)
    statistic, x = dense(problem.norm.stats_shape, "float64"), problem.specs["x"]
    saved = {"x": x, "dy": dense(SHAPE, "float32"), "mean": statistic, "var": statistic}

    forward = [problem.moments(), problem.forward(keep_stats=True)]
    halves = problem.backward_halves(saved, ("x", "weight"))

    for first, second in (forward, halves):
        assert sizes(planner.plan(first)) == sizes(planner.plan(second))
    sums = ("sum_g", "sum_gx") if problem.norm.center else ("sum_gx",)
    assert [half.outputs for half in halves] == [("dweight", *sums), ("dx",)]


def test_for_any_order_and_axes_the_loops_pair_each_element_with_its_statistic():
    shape = (2, 3, 4, 2)
    subsets = [axes for n in range(5) for axes in itertools.combinations(range(4), n)]
    for order, axes in itertools.product(itertools.permutations(range(4)), subsets):
        x = dense(shape, "float32", order)
        kept = [axis for axis in range(4) if axis not in axes]
        mean = dense(tuple(shape[axis] for axis in kept), "float64").placed(kept, 4)

        plan = plan_of(Request("standardize", axes=axes), x)

        seen = {copy.name: copy.spec for copy in plan.copies}
        specs = {"x": x, "y": x, "mean": mean} | seen
        steps = [[loop.strides[name] for loop in plan.loops] for name in specs]
        visited = offsets([loop.size for loop in plan.loops], steps)
        assert visited == offsets(shape, [spec.steps for spec in specs.values()]), (order, axes)


def offsets(sizes, operands):
    return sorted(
        [sum(i * stride for i, stride in zip(index, strides, strict=True)) for strides in operands]
        for index in itertools.product(*map(range, sizes))
    )


def test_strides_past_two_to_the_32_are_planned_exactly():
    plan = plan_of(layer(2**20), dense((3, 2**13, 2**20), "bfloat16"))

    assert plan.size == 3 * 2**33
    assert plan.count == 2**20


@pytest.mark.parametrize(
    ("dtype", "batch", "access", "homes"),
    [
        ("float32", 2, "summed", []),
        ("bfloat16", 2, "summed", []),
        ("float32", 1, "vector", ["dx"]),
        ("bfloat16", 1, "summed", [None]),
    ],
)
def test_a_broadcast_gradient_is_summed_unless_that_takes_more_memory(dtype, batch, access, homes):
    specs = {"x": dense(SHAPE, dtype), "pre_add": dense((batch, 12, 1, 1), dtype)}
    problem = Problem(group(3), specs)
    stats = dict.fromkeys(("mean", "var"), dense((2, 3), "float64"))
    job = problem.backward(specs | stats | {"dy": specs["x"]}, ("x", "pre_add"))

    plan = planner.plan(job, sums=True)

    assert ("dpre_add", access) in [(each.name, each.access) for each in plan.key.operands]
    assert [copy.home for copy in plan.copies] == homes
