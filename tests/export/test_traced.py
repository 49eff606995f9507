"""The cuts and the schedule give the same words on traced sizes as on Python's, however large."""

import ctypes
import operator
import random

import numpy as np
import pytest

from anynorm._backends.cpu.jit.access import load, store
from anynorm._backends.cpu.jit.compile import host, load_function
from anynorm._backends.cpu.jit.numbers import Number, traced
from anynorm._backends.cpu.jit.trace import ADDRESS, INDEX, Code
from anynorm._backends.cpu.store.compiled import trace_kernel
from anynorm._backends.cpu.tiling import choose_tiling
from anynorm._backends.cpu.tiling.schedule import Schedule
from anynorm._export import plans
from anynorm._export.interface import Function
from anynorm._plan import planner
from anynorm._plan.job import Scalars
from anynorm._plan.plan import Plan

SIZES = [2, 3, 4, 7, 16, 24, 32, 49, 64, 196, 320, 768, 1000, 4096, 12544, 50176, 65537]


def compiled(function, count):
    """`function`, from `count` integers to a list of numbers, as machine code."""
    code = Code("words", [ADDRESS, ADDRESS])
    source, target = code.arguments
    results = function([Number(load(source.advance(i, 8), INDEX)) for i in range(count)])
    for index, result in enumerate(results):
        store(target.advance(index, 8), traced(code, result).to("float64"))
    address = load_function(code.finish(), "words")

    def run(integers):
        given, found = np.array(integers, np.int64), np.empty(len(results))
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        prototype(address)(given.ctypes.data, found.ctypes.data)
        return found.tolist()

    return run


def test_traced_numbers_compute_as_pythons_do():
    names = "add sub mul floordiv mod truediv and_ or_ lt le gt ge eq ne"

    def results(numbers):
        a, b = numbers
        pairs = (a, b), (a, -3), (6, b)
        found = [getattr(operator, name)(*pair) for name in names.split() for pair in pairs]
        return [*found, -a, abs(a), a >> 1, a << 2, a.bit_length(), a / b < 1.1 * b, (a < b) * 3]

    run = compiled(results, 2)
    for a in range(-7, 8):
        for b in (-4, -1, 1, 2, 7):
            assert run([a, b]) == results([a, b])


@pytest.mark.parametrize("step", ["forward", "backward"])
@pytest.mark.parametrize("norm", ["batch", "group", "layer"])
@pytest.mark.parametrize("layout", [0, 1])
def test_traced_sizes_give_pythons_words(norm, step, layout):
    templates = plans.templates(Function(norm, step, "bfloat16", None), step)
    # The last case of a layout has every operand, and no size of 1.
    key, indices = templates[len(templates) // 2 * (1 + layout) - 1]
    _, frame = trace_kernel(key, host().instruction_set)

    def words(numbers):
        threads, *rest = numbers
        plan = Plan.from_numbers(key, Scalars(), iter(rest))
        return list(Schedule(choose_tiling(plan), threads).words(frame.tables).values())

    run, generator = compiled(words, 1 + len(indices)), random.Random(0)
    for _ in range(200):
        sizes = {name: generator.choice(SIZES) for name in plans.FACTORS}
        products = plans.products(sizes | {"batch": generator.choice(SIZES[:9])})
        numbers = [generator.choice([1, 2, 7, 64]), *(products[index] for index in indices)]
        if products[-1] < 1 << 36:
            assert run(numbers) == words(numbers), numbers


@pytest.mark.parametrize("step", ["forward", "backward"])
@pytest.mark.parametrize("norm", ["batch", "instance", "group", "layer"])
def test_a_template_with_a_calls_sizes_is_that_calls_plan(norm, step):
    function, generator = Function(norm, step, "float32", None), random.Random(0)
    names = plans.conditions(function, step)
    for _ in range(30):
        sizes = {
            n: generator.choice([1, 2, 7, 32, 33, 64]) if n in names else 1 for n in plans.FACTORS
        }
        case = {name for name in names if name not in ("last", "few_pixels", *plans.FACTORS)}
        case |= {name for name, size in sizes.items() if size > 1}
        if generator.random() < 0.5:
            case.add("last")
        if norm == "batch" and plans.has_few_pixels(sizes):
            case.add("few_pixels")

        template = plans._template(function, step, case)

        if template is None:
            with pytest.raises(ValueError, match="more than"):
                plans._problem(function, case, sizes)
        else:
            plan = planner.plan(plans._job(plans._problem(function, case, sizes), step, case))
            numbers = [plans.products(sizes)[index] for index in template.numbers]
            assert (template.key, numbers) == (plan.key, plan.numbers), sizes
