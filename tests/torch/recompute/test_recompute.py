"""`with recompute():` keeps no norm's output, and changes no bit of any gradient."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import anynorm
from anynorm._torch import compat
from tests.support import NORMS, arguments, channels_last, contiguous, noise, oracle, transposed
from tests.support.saved import counted_recomputations, kept_bytes, live_bytes
from tests.torch.autograd.test_kept import STOCK_RELU
from tests.torch.cases import NAMES, Tagged, case, images

SHAPE = (4, 6, 9, 10)

sees_outer_hooks = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="PyTorch 2.7 cannot hand a tensor on to outer hooks"
)


def leaves(dtype=torch.float32):
    """An input, the norm's weight and bias, and a factor whose gradient is the norm's output."""
    shapes = SHAPE, (6,), (6,), SHAPE
    return [images(*shape, seed=i).to(dtype).requires_grad_() for i, shape in enumerate(shapes)]


def norm(x, weight, bias, **options):
    return anynorm.group_norm(x, 2, weight, bias, **options)


def block(x, weight, bias, factor):
    return (norm(x, weight, bias, activation="silu") * factor).sum()


def recomputing(function):
    def run(*inputs):
        with anynorm.recompute():
            return function(*inputs)

    return run


def gradients(function, inputs, **options):
    return torch.autograd.grad(function(*inputs), inputs, allow_unused=True, **options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def check(function, inputs=None, run=None):
    """Hold the gradients to those without `recompute`. Tell how many outputs were made again."""
    inputs = inputs or leaves()
    expected = gradients(function, inputs)
    with counted_recomputations() as made:
        assert_same(gradients(run or recomputing(function), inputs), expected)
    return len(made)


def check_call(backend, fn, given):
    placed = backend.place(given)
    inputs = [placed[n].requires_grad_() for n in oracle.OPERANDS if torch.is_tensor(placed.get(n))]
    factor = torch.ones_like(placed["input"], requires_grad=True)

    def function(*_):
        found = backend(fn, **placed)
        y, *rest = found if isinstance(found, tuple) else (found,)
        return (y * factor).sum() + (rest[0].sin().sum() if given.get("return_sum") else 0)

    return check(function, [*inputs, factor])


@pytest.mark.interpreter(slow=True)
@pytest.mark.only("torch")
@pytest.mark.parametrize("name", NAMES)
def test_every_keyword_gives_the_same_bits(backend, name):
    made = check_call(backend, *case(name))

    # These keep no input, or no residual, to make the output from.
    assert made == (name not in ("instance-eval", "normalize-given", "standardize", "masked"))


@pytest.mark.interpreter
@pytest.mark.only("torch")
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_a_masked_output_is_made_again_at_a_large_mean(backend, layout):
    x, mask = layout(noise(SHAPE, mean=1e4)), noise((4, 1, 1, 10), seed=1) > -0.5
    given = {"input": x, "num_groups": 3, "weight": noise((6,)), "mask": mask, "activation": "silu"}

    assert check_call(backend, anynorm.group_norm, given) == 1


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.only("torch")
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("layout", [contiguous, channels_last, transposed])
@pytest.mark.parametrize("fn", NORMS)
def test_every_norm_layout_and_dtype_gives_the_same_bits(backend, fn, layout, dtype):
    x = layout(noise((3, 12, 37, 41) if backend.name == "cpu" else (3, 12, 5, 7), dtype, mean=30))
    given = arguments(fn, x)
    summed = {"pre_add": noise(x.shape, dtype, seed=3), "return_sum": True, "activation": "gelu"}

    assert check_call(backend, fn, given) == check_call(backend, fn, given | summed) == 1


def test_the_output_is_freed_in_forward():
    x, weight, bias, factor = leaves()
    with anynorm.recompute():
        y = norm(x, weight, bias)
        loss, memory = (y * factor).sum(), StorageWeakRef(y.untyped_storage())
    del y

    assert memory.expired() and loss.grad_fn is not None


def test_an_output_is_made_once_for_all_who_need_it_and_freed_after_the_last():
    x, weight, bias, factor = leaves()
    with counted_recomputations() as made, anynorm.recompute():
        y, seen = norm(x, weight, bias), []
        y.register_hook(lambda _: seen.append([each() for each in made]))
        loss = (y * factor).sum() + y.sin().sum() + y.mT.cos().sum()
        del y
        norm(x, weight, bias)  # Each norm drops the outputs that the program has done with.
        loss.backward(retain_graph=True)
        loss.backward()

    assert seen == [[None], [None, None]]


def test_nothing_is_left_after_backward_or_without_it():
    for runs_backward in (True, False):
        x, *rest = leaves()
        h = x * 2
        memory, loss = StorageWeakRef(h.untyped_storage()), recomputing(block)(h, *rest)
        gc.disable()
        try:
            del h
            loss.backward() if runs_backward else (loss := None)
            assert memory.expired()
        finally:
            gc.enable()


def test_recycled_memory_is_not_taken_for_an_earlier_output():
    def function(x, factor):
        first = anynorm.layer_norm(x, 512).data_ptr()
        anynorm.layer_norm(x[:2], 512)  # The first output is held until the next norm.
        with torch.no_grad():
            other = anynorm.layer_norm(x + factor, 512)
        assert other.data_ptr() == first
        return (other * factor).sum() + (anynorm.layer_norm(x, 512) * factor).sum()

    anynorm.empty_cache()
    assert check(function, [images(512, 512, seed=i).requires_grad_() for i in range(2)]) == 1


def test_running_statistics_move_once():
    x, weight, bias, factor = leaves()
    found, expected = torch.ones(2, 6), torch.ones(2, 6)
    anynorm.batch_norm(x, *expected, weight, bias, True)
    with anynorm.recompute():
        (anynorm.batch_norm(x, *found, weight, bias, True) * factor).sum().backward()

    assert torch.equal(found, expected)


def test_running_statistics_may_move_between_the_passes_of_an_eval_norm():
    def function(x, weight, bias, factor):
        running = torch.ones(2, 6)
        loss = (anynorm.batch_norm(x, *running, weight, bias) * factor).sum()
        running.mul_(3)
        return loss

    assert check(function) == 1


def without_grad(change):
    def run(y):
        with torch.no_grad():
            change(y)
        return y

    return run


def with_other_data(y):
    y.data = y.data.sign()
    return y


# What may happen to an output before an operator saves it, and how often it is then made again.
USES = {
    "view": (lambda y: y.flatten(2).mT, True),
    "slice": (lambda y: y[1:, ::2, 3], True),
    "expanded": (lambda y: y[:1].expand(SHAPE), True),
    "subclass": (lambda y: y.as_subclass(Tagged), True),
    "complex": (lambda y: torch.view_as_complex(y.view(-1, 2)), False),
    "detached": (torch.Tensor.detach, False),
    "cast": (torch.Tensor.bfloat16, True),
    "channels-last": (lambda y: y.contiguous(memory_format=torch.channels_last), True),
    "relu": (F.relu, True),
    "relu_": (F.relu_, True),
    "relu_, cast": (lambda y: y.relu_().double(), True),
    "relu6_": (partial(F.relu6, inplace=True), True),
    "silu": (F.silu, True),
    "silu_": (partial(F.silu, inplace=True), True),
    "hardswish_": (partial(F.hardswish, inplace=True), True),
    "leaky_relu": (partial(F.leaky_relu, negative_slope=0.3), True),
    "leaky_relu_": (partial(F.leaky_relu_, negative_slope=0.3), True),
    "gelu": (partial(F.gelu, approximate="tanh"), True),
    "relu beside": (lambda y: y.relu() * y, 2),  # Backward has been handed the first.
    "mul_": (lambda y: y.mul_(3), False),
    "mul_, relu_": (lambda y: y.mul_(3).relu_(), False),
    "relu_ on a view": (lambda y: (y[0].relu_(), y)[1].clone(), False),
    "written unseen": (without_grad(lambda y: y.add_(1)), False),
    "written unseen, relu": (lambda y: without_grad(lambda y: y.add_(1))(y).relu(), False),
    "written unseen, relu_": (lambda y: without_grad(lambda y: y.add_(1))(y).relu_(), False),
    "cast, written unseen": (lambda y: without_grad(lambda y: y.add_(1))(y.double()), False),
    "other data": (with_other_data, False),
}


@pytest.mark.parametrize("name", USES)
def test_an_output_may_be_viewed_cast_activated_or_written_to(name):
    use, is_made_again = USES[name]

    def function(x, weight, bias, factor):
        y = use(norm(x, weight, bias))
        return (y * factor.flatten()[: y.numel()].view(y.shape).to(y.dtype)).sum().real

    assert check(function) == is_made_again


@sees_outer_hooks
@pytest.mark.parametrize("name", ["relu", "relu_", "relu6_", "silu", "silu_", "gelu", "cast"])
def test_neither_the_output_nor_its_activation_is_kept(name):
    x, weight, bias, _ = inputs = leaves()
    run = recomputing(lambda: USES[name][0](norm(x, weight, bias)).sin())

    assert kept_bytes(run, ignored=inputs) == 0


@pytest.mark.parametrize("name", ["view", "relu", "relu_", "relu6_", "silu_", "gelu", "cast"])
def test_without_outer_hooks_neither_of_them_stays_in_memory(name):
    x, weight, bias, _ = leaves()

    def run():
        return USES[name][0](norm(x, weight, bias)).sin().sum()

    recomputing(run)()

    assert live_bytes(recomputing(run)) < x.nbytes / 4 < live_bytes(run)


def test_outputs_are_dropped_while_the_block_is_still_open():
    x, weight, bias, factor = leaves()
    with anynorm.recompute():
        y = norm(x, weight, bias).relu_().view(SHAPE)
        loss, memory = (y * factor).sum(), StorageWeakRef(y.untyped_storage())
        del y
        norm(x, weight, bias)

        assert memory.expired() and loss.grad_fn is not None


def test_a_chain_of_norms_is_made_again_a_few_at_a_time():
    def function(x, weight, bias, factor):
        y = x
        for _ in range(200):
            y = norm(y, weight, bias, residual=y, activation="tanh")
        return (y * factor).sum()

    assert check(function) == 160


@pytest.mark.parametrize("outer", [nullcontext, pytest.param(save_on_cpu, marks=sees_outer_hooks)])
def test_the_outputs_of_residual_blocks_are_made_again_from_the_residuals(outer):
    def function(x, weight, bias, factor):
        y = norm(x, weight, bias)
        for _ in range(5):
            y = norm(y * factor, weight, bias, residual=y, activation="relu", **STOCK_RELU)
        return y.sum()

    def run(*inputs):
        with outer():
            return recomputing(function)(*inputs)

    assert check(function, run=run) == 5  # The fifth of the six would make too long a chain.


def test_autocast_gives_the_same_bits():
    def function(x, weight, bias, factor):
        with torch.autocast("cpu", torch.bfloat16):
            y = norm(x, weight, bias)
            return (F.linear(y, factor[0, 0]) + F.linear(y, factor[0, 1])).float().sum()

    assert check(function) == 1


def test_double_backward_gives_the_same_bits():
    def penalty(function, *inputs):
        return sum(each.square().sum() for each in gradients(function, inputs, create_graph=True))

    assert check(partial(penalty, block), run=partial(penalty, recomputing(block))) == 1
    assert check(partial(penalty, block)) == 0  # The first backward finds it still there.


def test_batched_and_watched_backward_passes_give_the_same_bits():
    inputs = leaves()
    batched = {"grad_outputs": torch.arange(3.0), "is_grads_batched": True}
    found = gradients(recomputing(block), inputs, **batched)
    assert_same(found, gradients(block, inputs, **batched))

    losses = [function(*inputs) for function in (block, recomputing(block))]
    with FlopCounterMode(display=False):
        assert_same(*(torch.autograd.grad(loss, inputs) for loss in losses))


def test_under_torch_func_outputs_are_kept():
    inputs = [each.detach() for each in leaves()]

    assert_same(torch.func.grad(recomputing(block))(*inputs), torch.func.grad(block)(*inputs))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["inside", "outside", "both", "after"])
def test_checkpointing_gives_the_same_bits(place, reentrant):
    def tail(y, weight, bias, factor):
        return block(y * factor, weight, bias, factor)

    def whole(x, *rest):
        return tail(norm(x, *rest[:2]), *rest)

    checkpointed = partial(checkpoint, use_reentrant=reentrant)
    run = {
        "inside": recomputing(partial(checkpointed, whole)),
        "outside": partial(checkpointed, recomputing(whole)),
        "both": recomputing(partial(checkpointed, recomputing(whole))),
        "after": recomputing(lambda x, *r: checkpointed(recomputing(tail), norm(x, *r[:2]), *r)),
    }[place]
    found, expected = leaves(), leaves()
    run(*found).backward()
    checkpointed(whole, *expected).backward()

    assert_same([each.grad for each in found], [each.grad for each in expected])


@pytest.mark.parametrize("activation", [F.relu, F.silu])
def test_a_checkpoint_is_unpacked_once_if_an_output_is_read_before_its_activation(activation):
    def fork(x, weight, bias, factor):
        y = norm(x, weight, bias)
        return (activation(y) * factor).sum() + (y * factor).sum()

    found, expected = leaves(), leaves()
    checkpoint(recomputing(fork), *found, use_reentrant=False).backward()
    fork(*expected).backward()

    assert_same([each.grad for each in found], [each.grad for each in expected])


@sees_outer_hooks
def test_hooks_outside_see_all_that_is_kept_once_and_may_change_its_layout():
    packed, unpacked = [], []

    def pack(tensor):
        packed.append(tensor.shape)
        return torch.stack([tensor, tensor], -1).detach()

    def unpack(pair):
        unpacked.append(pair.shape[:-1])
        return pair[..., 0]

    def run(*inputs):
        with saved_tensors_hooks(pack, unpack), anynorm.recompute():
            return block(*inputs)

    assert check(block, run=run) == 1
    assert sorted(packed) == sorted(unpacked) == [SHAPE, SHAPE, (6,), (6,)]


@pytest.mark.parametrize("around", ["norm", "product", "all"])
def test_hooks_inside_get_the_output_itself(around):
    def hooks(place):
        return save_on_cpu() if around in (place, "all") else nullcontext()

    def function(x, weight, bias, factor):
        with hooks("norm"):
            y = norm(x, weight, bias)
        with hooks("product"):
            return (y * factor).sum()

    assert check(function) == 0


def test_without_sight_of_outer_hooks_those_take_precedence(monkeypatch):
    monkeypatch.setattr(compat.autograd, "_top_hooks", None)

    def run(*inputs):
        with save_on_cpu():
            return recomputing(block)(*inputs)

    assert check(block, run=run) == 0
    assert check(block, run=recomputing(recomputing(block))) == 1


@pytest.mark.parametrize("changed", range(4), ids=["input", "weight", "bias", "factor"])
def test_a_tensor_changed_before_backward_raises_autograds_error(changed):
    inputs = [each * 1 for each in leaves()]
    loss = recomputing(block)(*inputs)
    inputs[changed].add_(1)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bias_that_no_gradient_depends_on_may_change():
    def function(x, weight, bias, factor):
        loss = (norm(x, weight, bias := bias.clone()) * factor).sum()
        bias.add_(1)
        return loss

    assert check(function) == 1


def test_a_second_backward_raises_autograds_error():
    loss = recomputing(block)(*leaves())
    loss.backward()

    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_ends_the_block(error):
    with pytest.raises(error), anynorm.recompute():
        block(*leaves())
        raise error

    assert compat.saved_tensors_hooks() is None and check(block, run=block) == 0


def test_a_block_concerns_only_its_own_thread():
    barrier, expected = threading.Barrier(4), gradients(block, leaves())

    def run(recomputes):
        inputs = leaves()
        with anynorm.recompute() if recomputes else nullcontext():
            barrier.wait()
            loss = block(*inputs)
            barrier.wait()
        return loss, inputs

    with counted_recomputations() as made, ThreadPoolExecutor(4) as threads:
        graphs = list(threads.map(run, [True, False, True, False]))
        for found in threads.map(lambda graph: torch.autograd.grad(*graph), graphs[::-1]):
            assert_same(found, expected)

    assert len(made) == 2
