"""Use anynorm with each private name of PyTorch gone in turn, and print what happened as JSON.

It is a program of its own because anynorm looks the names up once. PyTorch needs most of them
itself, so each is deleted only while anynorm is being imported, in a fork.
"""

import importlib
import json
import os
import pkgutil
import sys
import tempfile
import traceback
import warnings

import torch
import torch._dynamo
import torch._inductor.compile_fx
import torch.distributed as dist

import anynorm
from anynorm.testing import assert_close

COMPAT = "anynorm._torch.compat"


def import_without(path):
    module, _, attribute = path.partition(":")
    parent, _, name = attribute.rpartition(".")
    owner, resolve = pkgutil.resolve_name(f"{module}:{parent}"), pkgutil.resolve_name
    value = getattr(owner, name)
    try:
        delattr(owner, name)
    except (AttributeError, TypeError):  # An attribute of a class that is written in C++.
        pkgutil.resolve_name = lambda each: resolve(each + "_is_gone" if each == path else each)
        importlib.import_module(COMPAT)
    else:
        importlib.import_module(COMPAT)
        if name != "compile_fx":  # This one is looked up when it is needed.
            setattr(owner, name, value)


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


def compiled(backend, **options):
    x = torch.randn(5, 8)
    found = torch.compile(lambda x: anynorm.layer_norm(x, 8), backend=backend, options=options)(x)
    assert_close(found, torch.nn.functional.layer_norm(x.double(), (8,)))


def graphs():
    compiled("aot_eager")
    compiled("anynorm")


def inductor():
    compiled("anynorm", inductor=True)


def ranks():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)

        def norm(x):
            return anynorm.layer_norm(x, 8, process_group=dist.group.WORLD, return_stats=True)

        x = torch.randn(5, 8)
        y, stats = torch.compile(norm, backend="aot_eager")(x)
        assert_close(y, torch.nn.functional.layer_norm(x.double(), (8,)))
        assert stats.count == 8


def outcome(path, use):
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            import_without(path)
            globals()[use]()
    except Exception:
        return traceback.format_exc()
    return sum("anynorm relies on" in str(warning.message) for warning in caught)


def main():
    torch.set_num_threads(1)
    # The forks share these kernels.
    x = torch.randn(5, 8).numpy()
    anynorm.backward(
        anynorm.layer_norm, x, x, 8, saved=anynorm.layer_norm(x, 8, return_stats=True)[1]
    )
    anynorm.layer_norm(x, 8)
    assert COMPAT not in sys.modules
    for path, use in json.loads(sys.argv[1]).items():
        if os.fork() == 0:
            print(json.dumps([path, outcome(path, use)]), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main()
