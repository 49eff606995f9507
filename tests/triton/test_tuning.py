"""Configs as data: their candidates, overriding them, and the command that times them."""

import sys
from itertools import islice

import pytest

from anynorm._backends.triton.tuning import choice, config
from anynorm._backends.triton.tuning.config import OVERRIDES, Workload
from anynorm._bench import cases
from benchmarks.gpu import tuning
from tests.support import check, sweep_case

from .test_compile import run


def plans_of(backend, fn, given):
    return [plan for plan, _ in tuning.passes(lambda: check(backend, fn, **given)).values()]


@pytest.mark.interpreter
@pytest.mark.only("triton")
@pytest.mark.parametrize(
    "sweep", ["batch", *(pytest.param(s, marks=pytest.mark.slow) for s in ("layer", "group-last"))]
)
def test_the_first_candidates_are_right_as_overrides(
    backend, small_tiles, launched, monkeypatch, fresh_calls, sweep
):
    fn, given = sweep_case(sweep, 24, 3, mean=100)
    plans = plans_of(backend, fn, given)
    assert [next(choice.candidates(plan)) for plan in plans] == list(map(choice.choose, plans))

    for configs in islice(zip(*map(choice.candidates, plans), strict=False), 1, 5):
        for plan, each in zip(plans, configs, strict=True):
            monkeypatch.setitem(OVERRIDES, Workload.of(plan), each)
        fresh_calls()
        before = len(launched)

        check(backend, fn, **given)

        wanted = {name for each in configs for name in each.kernels}
        assert wanted <= set(launched[before:])


@pytest.mark.interpreter
@pytest.mark.only("triton")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outer": 1, "lane": 8}, "tile and threads of forward are not among its candidates"),
        ({"steps": 1000}, "forward has steps=1000, but must have 1 to 64"),
    ],
)
def test_an_override_that_could_break_a_promise_is_refused(backend, fresh_calls, change, message):
    fn, given = sweep_case("layer", 64, 3)
    plan = plans_of(backend, fn, given)[0]
    best = choice.choose(plan)
    changed = best._replace(kernels={"forward": best.kernels["forward"]._replace(**change)})

    with tuning.overridden(Workload.of(plan), changed), pytest.raises(ValueError, match=message):
        check(backend, fn, **given)


@pytest.mark.interpreter
@pytest.mark.only("triton")
def test_a_winner_is_validated_and_printed_as_a_line_that_overrides(
    backend, monkeypatch, fresh_calls
):
    times = iter([9.0, 8.9, 3.0])
    monkeypatch.setattr(tuning, "microseconds", lambda *given: [next(times)] * 3)
    case = cases.parse("rms 3x16 float32 forward")

    (tuned,) = tuning.tune(case, 3, backend.device_type)

    row, _, line = tuning.lines(case, tuned)
    assert "LOSES 3.00x" in row
    overrides = {}
    exec(line.strip(), vars(config) | {"OVERRIDES": overrides})
    assert overrides == {tuned.workload: tuned.timings[2].config}


@pytest.mark.slow
def test_the_tuning_command_can_be_rehearsed():
    case = "batch 8x64x7x7 relu both"

    output = run(sys.executable, "-m", "benchmarks.gpu.tuning", "--rehearse", case)

    assert "of 2 passes. 0 configs failed." in output
