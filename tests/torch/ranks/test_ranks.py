"""`process_group=`, on real processes, against the float64 result of one."""

import os
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import anynorm
from anynorm import Stats, batch_norm, layer_norm
from anynorm._torch.ranks.collectives import _gather_on_device
from anynorm.testing import assert_close
from tests.support import Backend, assert_same_bits
from tests.support.coefficients import graph_norm
from tests.torch.cases import Operators, images

from .processes import new_process, on_each, on_ranks, shared_process, start
from .shards import SHARES, cases, check_shards, compare, evaluate_shard, masked, shards

pytestmark = pytest.mark.sampled

REFERENCE = Backend("reference", "torch")
MESSAGE = 2080  # The words that begin every exchange on the CPU.


# How ranks merge is the same for every back end, and each process compiles its own kernels.
@pytest.mark.parametrize(
    ("kind", "shares"), [*(("torch", each) for each in SHARES), ("numpy", SHARES[1])], ids=str
)
def test_uneven_and_empty_ranks_give_the_whole_tensors_result(kind, shares):
    plain = list(cases().values())

    check_shards(Backend("reference", kind), [*plain, *map(masked, plain)], shares)


@pytest.mark.only("torch")
@pytest.mark.only("cpu", "triton")
@pytest.mark.parametrize("name", ["batch", "rms"])
def test_the_kernels_work_across_ranks_at_a_large_mean(backend, name):
    check_shards(backend, [cases(mean=1e6)[name]], SHARES[0])


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.only("torch")
@pytest.mark.only("cpu", "triton")
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("name", list(cases()))
def test_the_kernels_work_across_any_ranks_with_and_without_masks(backend, name, dtype):
    for shares in SHARES if backend.name == "cpu" else SHARES[1:2]:
        check_shards(backend, [cases(dtype)[name], masked(cases(dtype)[name])], shares)


@pytest.mark.parametrize("name", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_coefficients_are_those_of_the_whole_tensor(name):
    own = [
        case._replace(arguments=case.arguments | {"coefficients": graph_norm})
        for case in map(cases().get, ("batch", "group", "layer", "rms"))
    ]

    check_shards(Backend(name, "torch"), [*own, masked(own[0])], SHARES[1])


def split_graphs(backend):
    """This rank's rows of the result and of its gradient, and the same from the whole input."""
    x = images(9, 4).double()
    rows, offsets = [([0, 1, 5], [0, 2, 2, 3]), ([2, 3, 4, 6, 7, 8], [0, 1, 3, 6])][dist.get_rank()]

    def run(x, offsets, group):
        given = {"segments": torch.tensor(offsets), "process_group": group}
        y = anynorm.instance_norm(x, **given, backend="reference")
        return y + anynorm.instance_norm(x, **given, coefficients=graph_norm, backend="reference")

    def with_gradient(run, x, *others):
        y = run(x.requires_grad_(), *others)
        return torch.stack([y.detach(), *torch.autograd.grad(y.sin().sum(), x)])

    split = torch.compile(run, backend=backend, fullgraph=True) if backend else run
    found = with_gradient(split, x[rows], offsets, dist.group.WORLD)
    return found.numpy(), with_gradient(run, x, [0, 3, 5, 9], None)[:, rows].numpy()


@pytest.mark.parametrize("route", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_a_segment_may_continue_on_other_ranks(route):
    for found, expected in on_each(split_graphs, [(route,), (route,)]):
        np.testing.assert_allclose(found, expected, atol=1e-11)


def test_only_some_ranks_may_have_a_mask():
    case = cases()["instance"]
    mask = np.arange(7)[:, None] < np.arange(7).reshape(7, 1, 1, 1) % 3 + 4
    case = case._replace(arguments=case.arguments | {"mask": mask}, cut=("mask",))
    first, second = shards(case, (4, 3))
    assert first.pop("mask").all()

    compare(case, on_each(evaluate_shard, [(REFERENCE, case.fn, each) for each in (first, second)]))


def test_a_nan_on_one_rank_spoils_only_its_own_statistic():
    def rows(bad):
        case = cases()["layer"]
        case.arguments["input"][0, 0, 6] = bad
        parts = [(REFERENCE, case.fn, each) for each in shards(case, SHARES[0])]
        first = on_each(evaluate_shard, parts)[0]
        return np.stack([first["y"], first["dinput"]], 2).reshape(6, -1)

    spoiled, sound = rows(np.nan), rows(0)

    assert np.isnan(spoiled[0]).all()
    assert_same_bits(spoiled[1:], sound[1:])


def norm(x, *args, fn=layer_norm, **options):
    """By default, a layer norm of this rank's columns of `images(3, 8)`."""
    options = {"process_group": dist.group.WORLD, "backend": "reference"} | options
    return fn(x, *args or [x.shape[-1]], **options)


def columns(x=None, dtype=torch.float32):
    x = images(3, 8) if x is None else x
    return x.chunk(dist.get_world_size(), -1)[dist.get_rank()].to(dtype, copy=True)


def exact():
    """This rank's part of the whole's output, and of its gradient for `y.sin().sum()`."""
    x = images(3, 8).double().requires_grad_()
    y = layer_norm(x, 8, backend="reference")
    return [columns(t.detach(), torch.float64) for t in (y, *torch.autograd.grad(y.sin().sum(), x))]


@contextmanager
def collectives():
    """The number of values that this rank sends in each."""
    sent = []
    with torch.profiler.profile(record_shapes=True) as profile:
        yield sent
    sent += [np.prod(e.input_shapes[0]) for e in profile.events() if e.name.startswith("gloo:")]


def count_collectives():
    for height in (2, 50):
        x, weight = images(2, 6, height, 5).requires_grad_(), images(6).requires_grad_()
        with collectives() as sent:
            norm(x, None, None, weight, fn=batch_norm, training=True).sum().backward()
        assert sent == [MESSAGE, MESSAGE]
    with collectives() as sent:
        norm(images(1000, 4).requires_grad_()).sum().backward()
    assert sent == [MESSAGE, 3 * 1000, MESSAGE]  # Only the moments do not fit into the message.

    stats = Stats(None, torch.zeros(6), torch.ones(6))
    with collectives() as sent:
        norm(x, stats.mean, stats.var, fn=batch_norm).sum().backward()
        norm(x, None, None, fn=batch_norm, training=True, stats=stats).sum().backward()
        text = anynorm.explain(layer_norm, x, 5, process_group=dist.group.WORLD)
    assert sent == []
    assert (
        text.count("ranks:") == 1
        and "2; each sends 14,400 bytes of moments before that kernel, and 9,600" in text
    )


def test_a_small_payload_takes_one_collective_each_way_and_there_is_none_for_given_statistics():
    on_ranks(2, count_collectives)


def use_the_functions_around():
    x, (y, dx) = columns(), exact()
    options = {"process_group": dist.group.WORLD, "backend": "reference"}
    stats = anynorm.moments(layer_norm, x, 4, **options)

    assert stats.count == 8
    assert_close(layer_norm(x, 4, stats=stats, backend="reference"), y)
    assert_close(anynorm.prepare(layer_norm, x * 0, 4, **options)(x), y)
    for saved in (None, stats, Stats(None, stats.mean, stats.var)):
        grads = anynorm.backward(layer_norm, y.cos().float(), x, 4, saved=saved, **options)
        assert_close(grads.input, dx, gradient=True)
    with torch.inference_mode():
        assert_close(norm(columns()), y)
    assert norm(x, out=x) is x
    assert_close(x, y)


def test_moments_prepare_backward_and_out_work_across_ranks():
    on_ranks(2, use_the_functions_around)


def use_two_subgroups():
    rank, x = dist.get_rank(), images(4, 3, 5)
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    pair = torch.cat([x[rank % 2], x[rank % 2 + 2]], -1).double()

    y = norm(x[rank], process_group=groups[rank % 2])

    assert_close(y, layer_norm(pair, 10, backend="reference").chunk(2, -1)[rank // 2])
    with pytest.raises(ValueError, match="layer_norm: process_group does not include this rank"):
        norm(x[rank], process_group=groups[1 - rank % 2])


def test_subgroups_keep_to_themselves():
    on_ranks(4, use_two_subgroups)


def need_different_gradients():
    x, weight = columns().requires_grad_(dist.get_rank() == 0), torch.ones(4, requires_grad=True)

    norm(x, 4, weight).sin().sum().backward()

    if x.requires_grad:
        assert_close(x.grad, exact()[1], gradient=True)


def test_a_rank_that_needs_no_input_gradient_still_serves_those_that_do():
    on_ranks(2, need_different_gradients)


def use_checkpoints_and_modes():
    def selective():
        return create_selective_checkpoint_contexts(
            lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE
        )

    def watched(x):
        with Operators():
            y, stats = norm(x, return_stats=True)
        assert stats.count == 8
        return y

    for run in (
        lambda x: checkpoint(norm, x, use_reentrant=True),
        lambda x: checkpoint(norm, x, use_reentrant=False),
        lambda x: checkpoint(norm, x, use_reentrant=False, context_fn=selective),
        watched,
    ):
        y = run(x := columns().requires_grad_())
        y.sin().sum().backward()
        assert_close(y, exact()[0])
        assert_close(x.grad, exact()[1], gradient=True)
    assert norm(columns().to("meta")).shape == (3, 4)


def test_checkpointing_and_dispatch_modes_stay_global():
    on_ranks(2, use_checkpoints_and_modes)


class Model(torch.nn.Module):
    def forward(self, x):
        return norm(x)


def try_what_cannot_work():
    x = columns().requires_grad_()
    for attempt, reason in [
        (lambda: torch.vmap(norm)(x), "a torch.func transform"),
        (lambda: torch.func.jvp(norm, (x,), (x,)), "a torch.func transform"),
        (lambda: torch.export.export(Model(), (x,)), "the model is being exported"),
    ]:
        with pytest.raises(ValueError, match=f"layer_norm: process_group needs .* since {reason}"):
            attempt()
    norm(x).sin().sum().backward()  # A plain backward leaves a shortcut, which these must not take.
    with pytest.raises(RuntimeError, match="only a plain first derivative, but create_graph"):
        torch.autograd.grad(norm(x).sin().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="only a plain first derivative"):
        torch.autograd.grad(norm(x), x, images(2, 3, 4), is_grads_batched=True)


def test_what_cannot_work_across_ranks_is_refused():
    on_ranks(2, try_what_cannot_work)


def make_mistakes():
    x, options = images(3, 4), {"process_group": dist.group.WORLD}
    running = {"fn": batch_norm, "training": True}
    with collectives() as sent:
        for mistake, message in [
            (lambda: norm(x, 4, images(8)), r"weight has shape \(8,\)"),
            (lambda: norm(x, mask=images(3, 8) > 0), r"mask has shape \(3, 8\)"),
            (lambda: norm(x, 4, x[0], out=x), "out overlaps weight"),
            (lambda: norm(x, images(4), images(4), **running, momentum=None), "momentum=None"),
            (lambda: norm(x, process_group="world"), "process_group is a str, but must be"),
            (lambda: anynorm.backward(layer_norm, x[0], x, 4, **options), "grad_output has shape"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                mistake()
    assert sent == []


def test_a_wrong_argument_is_refused_before_the_collective():
    on_ranks(1, make_mistakes)


def make_different_calls():
    is_last = dist.get_rank() == dist.get_world_size() - 1
    running = torch.zeros(4), torch.ones(4)

    def backward_pass(x):
        stats = Stats(12, torch.zeros(3), torch.ones(3))
        return norm(layer_norm, x, x, 4, fn=anynorm.backward, saved=stats)

    x = images(3, 4)
    for usual, odd, named in [
        (lambda: norm(images(2, 4, 8)), lambda: norm(images(4, 2, 8)), r"shape \(4, 2\)"),
        (lambda: norm(x), lambda: norm(images(5, 4)), r"shape \(5,\)"),
        (lambda: norm(x), lambda: norm(images(5000, 4)), r"shape \(5000,\)"),
        (lambda: norm(images(4000, 4)), lambda: norm(images(5000, 4)), r"shape \(5000,\)"),
        (lambda: norm(x), lambda: norm(images(0, 4)), r"shape \(0,\)"),
        (lambda: norm(x.numpy()), lambda: norm(x.numpy(), fn=anynorm.rms_norm), "rms_norm"),
        (lambda: norm(x), lambda: norm(x, eps=0.5), "eps=0.5"),
        (lambda: norm(x), lambda: backward_pass(x), "backward pass"),
        (lambda: norm(x, *running, fn=batch_norm, training=True), lambda: norm(x.T), "layer_norm"),
    ]:
        with pytest.raises(ValueError, match=f"rank 0 is in .* rank 2 in .*{named}.* same calls"):
            odd() if is_last else usual()
    assert not running[0].any()

    first, second = (norm(images(rows, 4).requires_grad_()).sum() for rows in (2, 3))
    with pytest.raises(ValueError, match="rank 2 in the backward pass"):
        (first if is_last else second).backward()

    # The group is still in step, also for a payload that needs a second collective.
    whole = images(1500, 6).double().requires_grad_()
    y = layer_norm(whole, 6, backend="reference")
    y.sin().sum().backward()
    part = columns(whole.detach(), torch.float64).requires_grad_()
    norm(part).sin().sum().backward()
    assert_close(part.grad, columns(whole.grad, torch.float64), gradient=True)


def test_ranks_that_make_different_calls_all_raise_and_can_go_on():
    on_ranks(3, make_different_calls)


def compare_calls_as_a_device_would():
    rank, group = dist.get_rank(), dist.group.WORLD
    payload = torch.full((3,), rank, dtype=torch.float64)

    assert _gather_on_device(payload, "one call", group).tolist() == [[0] * 3, [1] * 3]
    with pytest.raises(RuntimeError, match="must make the same calls"):
        _gather_on_device(payload, f"call {rank}", group)


def test_a_devices_payload_has_a_word_that_tells_the_call():
    on_ranks(2, compare_calls_as_a_device_would)


def save_other_statistics():
    x = columns()
    for mask in (None, torch.tensor([True, False, True, True]) if dist.get_rank() else None):
        whole = norm(layer_norm, x, 4, fn=anynorm.moments, mask=mask)
        own = anynorm.moments(layer_norm, x, 4, mask=mask, backend="reference")
        gradient = partial(norm, layer_norm, x, x, 4, fn=anynorm.backward, mask=mask)

        assert_same_bits(gradient(saved=whole).input, gradient().input)
        for wrong in (own, whole + whole):
            with pytest.raises(ValueError, match=r"counts of saved add up to \d+ on rank 1"):
                gradient(saved=wrong if dist.get_rank() else whole)


def test_saved_statistics_must_be_those_of_all_ranks():
    on_ranks(2, save_other_statistics)


def lose_the_last_rank():
    module, x = anynorm.nn.SyncBatchNorm(6, momentum=None), images(4, 6)
    if dist.get_rank() == dist.get_world_size() - 1:
        os._exit(0)
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}

    with pytest.raises(RuntimeError, match=r"gloo|Connection"):
        module(x)

    for name, buffer in module.named_buffers():
        assert torch.equal(buffer, before[name]), name


def test_a_dead_rank_raises_on_the_others_and_leaves_their_buffers_alone():
    with new_process() as doomed:
        *others, dead = start(
            [shared_process(0), shared_process(1), doomed], lose_the_last_rank, [()] * 3
        )

    assert isinstance(dead.exception(), BrokenProcessPool)
    assert [other.result() for other in others] == [None, None]
