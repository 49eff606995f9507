"""However a packed input lies in memory, a segment is one stretch of one loop."""

import itertools

import pytest

from anynorm._plan import planner
from anynorm._plan.problem import Problem
from anynorm._plan.request import Request
from anynorm._plan.spec import dense

REQUESTS = [
    *(Request("instance_norm", channel_axis=axis) for axis in (1, 2, 3)),
    *(Request("group_norm", channel_axis=a, num_groups=g) for a in (1, 2, 3) for g in (1, 2, 6)),
    *(Request("layer_norm", normalized_shape=(6,) * rank) for rank in (1, 2, 3)),
]


def plan_of(request, rows, order, segments):
    weight = (segments, *(request.normalized_shape or (6,)))
    specs = {"x": dense((rows, 6, 6, 6), "float32", order), "weight": dense(weight, "float32")}
    specs["segments"] = dense((segments + 1,), "int64")
    return planner.plan(Problem(request, specs).forward(keep_stats=True))


@pytest.mark.parametrize("request_", REQUESTS, ids=lambda r: r.function)
def test_the_loops_do_not_depend_on_the_number_of_rows_or_segments(request_):
    for order in itertools.permutations(range(4)):
        plans = [plan_of(request_, rows, order, n) for rows, n in [(2, 1), (5, 5), (4000, 3)]]
        if order[0] == 0:  # One row has no stride that would tell any other order.
            plans.append(plan_of(request_, 1, order, 2))

        for plan in plans:
            cut = plan.loops[plan.key.segments.loop]
            assert plan.key == plans[0].key and plan.steps_per_row == plans[0].steps_per_row
            x = dense((plan.segments.rows, 6, 6, 6), "float32", order)
            x = next((copy.spec for copy in plan.copies if copy.name == "x"), x)
            assert cut.strides["x"] * plan.steps_per_row == x.strides[0]
            assert plan.size == plan.segments.rows * 6**3
