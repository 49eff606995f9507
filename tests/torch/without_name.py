"""Use anynorm with some private names of PyTorch gone, and print the warnings as JSON.

It is a program of its own because anynorm looks the names up once. PyTorch needs most of them
itself, so they are hidden from anynorm alone, in a fork for each list of names.
"""

import copy
import json
import os
import pkgutil
import sys
import tempfile
import traceback
import warnings

import torch
import torch._dynamo
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import anynorm
from anynorm.testing import assert_close

COMPAT = "anynorm._torch.compat"


def hide(paths):
    resolve = pkgutil.resolve_name
    pkgutil.resolve_name = lambda path: resolve(path + "_is_gone" if path in paths else path)


class Subclass(torch.Tensor):
    pass


def eager():
    for rows in (3, 5, 5):
        x = torch.randn(rows, 8, requires_grad=True)
        y, expected = anynorm.layer_norm(x, 8), torch.nn.functional.layer_norm(x.double(), (8,))
        assert_close(y, expected.detach())
        found, exact = (torch.autograd.grad(each, x, x * x)[0] for each in (y, expected))
        assert_close(found, exact.double(), gradient=True)
    x = x.detach()
    assert_close(anynorm.layer_norm(x.t().contiguous().t()[:4].contiguous(), 8), expected[:4])
    assert type(anynorm.layer_norm(x.as_subclass(Subclass), 8)) is Subclass
    assert anynorm.layer_norm(x.to("meta"), 8).is_meta
    assert_close(torch.vmap(lambda row: anynorm.layer_norm(row, 8))(x), expected)
    assert_close(torch.jit.trace(lambda x: anynorm.layer_norm(x, 8), x + 1)(x), expected)
    with torch.autocast("cpu"), torch.profiler.record_function("outer"):
        assert anynorm.layer_norm(x, 8).dtype == torch.float32
    large = torch.randn(1 << 15, 8)
    assert torch.equal(anynorm.layer_norm(large, 8)[:2], anynorm.layer_norm(large[:2], 8))
    module = anynorm.nn.SyncBatchNorm(8).eval()
    assert_close(module(x), x.double() / (1 + module.eps) ** 0.5)
    anynorm.verify(torch.nn.LayerNorm(8), x)


def model():
    layers = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
    ours, x = torch.nn.Sequential(*layers), torch.randn(5, 8)
    exact = copy.deepcopy(ours).double()
    anynorm.convert(ours, recompute=True)
    checkpoint(ours, x, use_reentrant=False).square().sum().backward()
    exact(x.double()).square().sum().backward()
    assert_close(ours[0].weight.grad, exact[0].weight.grad, gradient=True)


def graphs():
    x = torch.randn(5, 8)
    for backend in ("aot_eager", "anynorm"):
        found = torch.compile(lambda x: anynorm.layer_norm(x, 8), backend=backend)(x)
        assert_close(found, torch.nn.functional.layer_norm(x.double(), (8,)))


def ranks():
    """The error, if there is one: stock operators would use this rank's values alone."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        x = torch.randn(5, 8)
        try:
            y = anynorm.layer_norm(x, 8, process_group=dist.group.WORLD)
        except ValueError as error:
            return str(error)
        assert_close(y, torch.nn.functional.layer_norm(x.double(), (8,)))
        return None


def outcome(paths):
    hide(paths)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            eager()
            model()
            graphs()
            error = ranks()
    except Exception:
        return traceback.format_exc()
    messages = [str(warning.message) for warning in caught]
    return {"warnings": [each for each in messages if "anynorm relies on" in each], "ranks": error}


def main():
    torch.set_num_threads(1)
    assert COMPAT not in sys.modules
    for paths in json.loads(sys.argv[1]):
        if os.fork() == 0:
            print(json.dumps(outcome(paths)), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main()
