"""One suite for every back end: a test that takes `backend` runs on each of them."""

import dataclasses
import gc
import importlib
import math
import os
import random
import sys
import tempfile
from collections import defaultdict

import pytest

# Tests run in several processes, and a spinning OpenMP pool would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# For the tests of sharding. XLA's pool then has as many threads, even on fewer cores.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
pytest.register_assert_rewrite("tests.support")

from tests.support.isolation import *  # noqa: E402, F403 (fixtures)
from tests.support.machines import *  # noqa: E402, F403 (fixtures)

from .support import Backend, jax_arrays  # noqa: E402

# Triton is made for Linux alone.
BACKENDS = ["cpu", "triton", "reference"] if sys.platform == "linux" else ["cpu", "reference"]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        help="with 'cuda', the shared suite runs on the GPU's kernels, and on no others",
    )
    parser.addoption(
        "--kernel-cache",
        metavar="DIR",
        help="keep compiled kernels here from run to run, and not in a temporary folder",
    )
    parser.addoption(
        "--shuffle", type=int, metavar="SEED", help="run the tests in this seed's random order"
    )


def pytest_configure(config):
    # The suite has a kernel cache of its own, which its workers and their children inherit.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="anynorm-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["ANYNORM_CACHE_DIR"] = config.getoption("kernel_cache") or folder.name
    if config.getoption("device") == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    device = metafunc.config.getoption("device")
    names = BACKENDS if device == "cpu" else ["triton"]
    kinds = ("numpy", "torch", "jax")
    backends = [Backend(name, kind, device) for name in names for kind in kinds]
    backends = [each for each in backends if each.is_torch or each.name != "triton"]
    for only in metafunc.definition.iter_markers("only"):
        backends = [each for each in backends if {each.name, each.kind} & set(only.args)]
    metafunc.parametrize("backend", backends, ids=str)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_suits_jax, _without_unmarked_interpreter_tests(items))
    if config.getoption("device") == "cpu":
        _move_costly_cases_to_the_slow_set(items)
    seed = config.getoption("shuffle")
    if seed is not None:
        random.Random(seed).shuffle(items)


def pytest_collection_finish(session):
    # The libraries and the tests live to the end, and each full collection would walk them all.
    gc.collect()
    gc.freeze()


def _without_unmarked_interpreter_tests(items):
    """Triton's interpreter is slow, so it takes only the tests, or parameters, marked for it.

    Those marked `interpreter(slow=True)` it takes in the slow set.
    """
    kept = []
    for item in items:
        if _is_interpreted(item):
            marks = list(item.iter_markers("interpreter"))
            if not marks:
                continue
            if all(mark.kwargs.get("slow") for mark in marks):
                item.add_marker(pytest.mark.slow)
        kept.append(item)
    return kept


def _move_costly_cases_to_the_slow_set(items):
    """Of a costly test's sets of parameters, the quick set keeps a share on each back end.

    The choice depends on the test's name alone, so every worker and every run makes the same one.
    """
    groups = defaultdict(list)
    for item in items:
        is_costly = _is_interpreted(item) or item.get_closest_marker("sampled")
        if is_costly and not item.get_closest_marker("slow"):
            groups[item.path, item.originalname, _backend_of(item)].append(item)
    for cases in groups.values():
        share = 1 / 3 if _is_interpreted(cases[0]) else 1 / 2
        random.Random(cases[0].originalname).shuffle(cases)
        for item in cases[math.ceil(share * len(cases)) :]:
            item.add_marker(pytest.mark.slow)


def _is_interpreted(item):
    return _backend_of(item) == Backend("triton", "torch", "cpu")


def _suits_jax(item):
    return not _is_on_jax(item) or jax_arrays.takes(item, _backend_of(item))


def _is_on_jax(item):
    return getattr(_backend_of(item), "kind", None) == "jax"


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


@pytest.fixture(autouse=True)
def float64_in_jax(request):
    """The shared suite needs it. `tests/jax` runs without, as JAX does by default."""
    if not _is_on_jax(request.node):
        yield
        return
    with importlib.import_module("jax").enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def no_idle_overflow_checks(request, monkeypatch):
    """The interpreter spends a fifth of its time on these, and ignores what they find."""
    if _is_interpreted(request.node):
        builder = importlib.import_module("triton.runtime.interpreter").interpreter_builder
        options = dataclasses.replace(builder.options, sanitize_overflow=False)
        monkeypatch.setattr(builder, "options", options)


@pytest.fixture(scope="session")
def library():
    """Imports a model library when a test needs it: together they take ten seconds."""
    importlib.import_module("examples.model_libraries")
    return importlib.import_module
