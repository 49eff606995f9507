"""Graphs that leave the process hold stock operators only, and other sizes than the example's."""

import io

import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch.export import Dim, export

import anynorm
from anynorm.testing import assert_close
from tests.torch.cases import CPU, assert_same_step, case, every_case, images, network

pytestmark = [
    pytest.mark.sampled,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


class Calling(torch.nn.Module):
    """A case, with its input left open."""

    def __init__(self, name, **changes):
        super().__init__()
        self.fn, arguments = case(name)
        arguments = CPU.place(arguments) | {"return_sum": False, "return_stats": False} | changes
        self.example = arguments.pop("input")
        self.others = {n: value for n, value in arguments.items() if not torch.is_tensor(value)}
        for name in arguments.keys() - self.others.keys():
            self.register_buffer(name, arguments[name])

    def forward(self, x):
        return self.fn(x, **dict(self.named_buffers()), **self.others)


def operators(program):
    return {str(node.target) for node in program.graph.nodes if node.op == "call_function"}


def assert_same_call(other, module, fresh):
    x = module.example * 2 + 1
    assert_close(other(x), fresh(x.double()), scale=10)


@every_case
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_stock_operators_that_give_the_same_results(name, strict):
    module, fresh = Calling(name), Calling(name)
    program = export(module, (module.example,), strict=strict)
    exported = program.module()

    assert all(target.startswith("aten.") for target in operators(program))
    assert_same_call(exported, module, fresh)
    for buffer, expected in fresh.named_buffers():
        if expected.is_floating_point():
            assert_close(exported.get_buffer(buffer), expected)


@pytest.mark.parametrize("training", [False, True])
def test_an_exported_model_names_its_norms_and_takes_other_sizes(training):
    sizes = ({0: Dim("batch", min=2, max=999), 2: Dim("height", min=2, max=999)},)
    program = export(network().train(training), (images(),), dynamic_shapes=sizes)
    x = images(3, 6, 4, 5)

    norms = ("batch", "group", "instance", "layer", "rms")
    assert {f"aten.{norm}_norm.default" for norm in norms} <= operators(program)
    exact = network(torch.nn).train(training).double()(x.double())
    assert_same_step({"y": program.module()(x)}, {"y": exact})


def test_an_exported_formula_takes_other_sizes():
    changes = {"weight": None, "bias": None}
    module, fresh = Calling("instance", **changes), Calling("instance", **changes)
    sizes = ({0: Dim("batch", min=2), 1: Dim("length", min=2)},)
    exported = export(module, (module.example,), dynamic_shapes=sizes).module()
    x = images(4, 9, 6)

    assert_close(exported(x), fresh(x.double()))
    assert_close(exported.running_var, fresh.running_var)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_gives_the_same_results(dynamo):
    model = torch.nn.Sequential(network()[:-1], Calling("group", **_FOR_FOUR_CHANNELS)).eval()
    file, x = io.BytesIO(), images(seed=1)
    if dynamo:
        graph = torch.onnx.export(model, (images(),), dynamo=True, verbose=False).model_proto
    else:
        torch.onnx.export(model, (images(),), file, dynamo=False)
        graph = file.getvalue()
    runtime = ReferenceEvaluator(graph)
    (y,) = runtime.run(None, {runtime.input_names[0]: x.numpy()})

    assert {node.domain for node in runtime.proto_.graph.node} == {""}
    assert_same_step({"y": torch.from_numpy(y)}, {"y": model.double()(x.double())})


_FOR_FOUR_CHANNELS = {"num_groups": 2, "weight": images(2, 4), "bias": None, "pre_add": None}


@every_case
def test_jit_trace_records_the_call(name):
    module = Calling(name)
    traced = torch.jit.trace(module, module.example, check_trace=False)

    assert_same_call(traced, module, Calling(name))


def test_a_traced_model_takes_another_batch():
    model, x = network().eval(), images(3, 6, 4, 5)
    model(images())
    traced = torch.jit.trace(model, images())

    assert_same_step({"y": traced(x)}, {"y": network(torch.nn).eval().double()(x.double())})


def test_fx_records_the_function_as_one_node():
    def function(x, slope):
        return anynorm.group_norm(x, 2, activation="leaky_relu", negative_slope=slope)

    traced, inputs = torch.fx.symbolic_trace(function), (images(), images(6))

    assert [n.target for n in traced.graph.nodes if n.op == "call_function"] == [anynorm.group_norm]
    assert torch.equal(traced(*inputs), function(*inputs))
