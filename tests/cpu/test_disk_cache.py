"""Compiled kernels are kept on disk, and only whole entries of the user's own are ever run."""

import ast
import errno
import os
import py_compile
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import resolve_name
from inspect import unwrap
from pathlib import Path

import numpy as np
import pytest

llvm = pytest.importorskip("llvmlite.binding")

import anynorm  # noqa: E402
from anynorm import _cli, _fingerprint, _system  # noqa: E402
from anynorm._backends.cpu.jit.compile import host, once  # noqa: E402
from anynorm._backends.cpu.jit.instruction_sets import PORTABLE  # noqa: E402
from anynorm._backends.cpu.store import compiled, disk_cache  # noqa: E402
from tests.support import assert_same_bits, noise  # noqa: E402

PACKAGE = Path(anynorm.__file__).parent
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's permissions and limits")

# It prints how many functions it compiled for the cache, and a digest of its results.
PROGRAM = """
import hashlib, sys, numpy as np, anynorm
exec(sys.argv[1])
from anynorm._backends.cpu.store import compiled

compilations, compile_function = [], compiled.compile_function
compiled.compile_function = lambda *a, **k: compilations.append(a) or compile_function(*a, **k)
x, running = np.arange(80_000, dtype="f").reshape(4, 2, -1), np.ones((2, 2), "f")
y = anynorm.batch_norm(x, *running, training=True)
print(len(compilations), hashlib.sha256(y.tobytes() + running.tobytes()).hexdigest())
"""
FUNCTIONS = 3  # A kernel, its launcher, and the update of the running statistics.


def start(before="", **variables):
    command = sys.executable, "-c", PROGRAM, before
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables)


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    compilations, digest = output.split()
    return int(compilations), digest


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYNORM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/kernels"


@pytest.fixture
def run_anew(monkeypatch, fresh_calls):
    """Make a call as a new process would, check it, and list the functions that it compiled."""
    x = noise((3, 40))
    with monkeypatch.context() as patch:
        patch.setenv("ANYNORM_CACHE_DIR", "")
        expected = anynorm.rms_norm(x, 40)
    names, compile_function = [], compiled.compile_function

    def record(text, function, **options):
        names.append(function)
        return compile_function(text, function, **options)

    def run():
        names.clear()
        for name in ("kernel", "launcher"):
            monkeypatch.setattr(compiled, name, once(unwrap(getattr(compiled, name))))
        fresh_calls()
        assert_same_bits(anynorm.rms_norm(x, 40), expected)
        return sorted(names)

    monkeypatch.setattr(compiled, "compile_function", record)
    return run


BOTH = ["kernel", "launch"]


def test_processes_may_write_at_once_and_a_later_one_compiles_nothing(folder):
    first = [finish(process) for process in [start() for _ in range(4)]]

    assert finish(start()) == (0, first[0][1])
    assert len({digest for _, digest in first}) == 1
    assert len(contents(folder)) == FUNCTIONS


def test_no_entry_holds_an_address(folder, tmp_path):
    # Each process has its libraries and its heap at other addresses, and another seed for hashes.
    other = tmp_path / "other"
    for process in [start(PYTHONHASHSEED="1"), start(ANYNORM_CACHE_DIR=str(other))]:
        assert finish(process)[0] == FUNCTIONS

    assert contents(folder) == contents(other / "kernels")


def test_a_reader_never_sees_half_of_a_write():
    versions = [bytes([number]) * 200_000 for number in range(4)]
    disk_cache.write("key", versions[0])

    def write_and_read(data):
        for _ in range(20):
            disk_cache.write("key", data)
            yield disk_cache.read("key")

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(set, map(write_and_read, versions)))

    # Windows may refuse to open a file that is being replaced, which counts as a miss.
    assert seen <= {*versions, None} if os.name == "nt" else seen <= set(versions)


def flip_a_bit(position):
    def damage(path, other):
        data = bytearray(path.read_bytes())
        data[int(position * (len(data) - 1))] ^= 1
        path.write_bytes(data)

    return damage


def link_to_a_copy(path, other):
    path.symlink_to(path.replace(path.parent.parent / "copy"))


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path, other: os.truncate(path, 0), id="empty"),
        pytest.param(lambda path, other: os.truncate(path, path.stat().st_size - 1), id="short"),
        pytest.param(lambda path, other: path.write_bytes(path.read_bytes() + b"\0"), id="long"),
        *(pytest.param(flip_a_bit(at), id=f"a bit at {at}") for at in (0, 0.01, 0.5, 1)),
        pytest.param(lambda path, other: shutil.copy(other, path), id="another key's"),
        pytest.param(lambda path, other: path.chmod(0o666), id="writable by all", marks=posix),
        pytest.param(link_to_a_copy, id="a link", marks=posix),
    ],
)
def test_a_damaged_or_foreign_entry_is_compiled_again_and_replaced(folder, run_anew, damage):
    assert run_anew() == BOTH
    whole = contents(folder)

    damage(*sorted(folder.iterdir(), key=lambda path: b"launch" not in path.read_bytes()))

    assert run_anew() == ["launch"]
    assert contents(folder) == whole
    assert run_anew() == []


@pytest.mark.parametrize(
    ("owner", "name", "value", "again"),
    [
        (compiled, "fingerprint", lambda: "other source", BOTH),
        (compiled.llvmlite, "__version__", "0.1", BOTH),
        (llvm, "llvm_version_info", (1, 2, 3), BOTH),
        (compiled, "loadable_triple", lambda: "another-system", BOTH),
        (compiled, "host", lambda: host()._replace(cpu="another"), BOTH),
        (compiled, "host", lambda: host()._replace(features="+another"), BOTH),
        (compiled, "host", lambda: host()._replace(instruction_set=PORTABLE), BOTH),
        (_system, "cache_bytes", lambda level: 12345 << level, ["launch"]),
    ],
    ids=["source", "llvmlite", "LLVM", "system", "cpu", "features", "instructions", "caches"],
)
def test_all_that_shapes_the_code_is_in_its_key(monkeypatch, run_anew, owner, name, value, again):
    run_anew()
    monkeypatch.setattr(owner, name, value)

    assert run_anew() == again
    assert run_anew() == []


def test_activations_that_differ_in_one_constant_each_get_their_own():
    x = np.array([[-1.0, 1.0]], np.float32)

    for scale in (2.0, 2.0 + 2**-20):
        y = anynorm.layer_norm(x, 2, eps=0, activation=lambda z, m, scale=scale: z * scale)
        assert y.tolist() == [[-scale, scale]]


def imports(path):
    """The package's files that `path` imports."""
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = resolve_name("." * node.level + (node.module or ""), package)
            base = PACKAGE.parent.joinpath(*module.split("."))
            for alias in node.names:
                files = base / f"{alias.name}.py", base / alias.name / "__init__.py"
                files += base.with_suffix(".py"), base / "__init__.py"
                yield next(file for file in files if file.exists())


def test_the_fingerprint_covers_all_that_the_kernels_import():
    reached, waiting = set(), {Path(compiled.__file__)}
    while waiting:
        reached |= waiting
        waiting = {file for path in waiting for file in imports(path)} - reached

    covered = {path for pattern in _fingerprint.SOURCES for path in PACKAGE.glob(pattern)}
    assert reached - covered == {Path(_fingerprint.__file__)}


def test_the_source_counts_by_its_text_and_only_if_it_is_the_one_that_runs(folder, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "src/anynorm")
    edit = f"open({str(copy / '_plan/plan.py')!r}, 'a').write('# Edited.')"
    elsewhere = {"PYTHONPATH": str(copy.parent)}
    finish(start())
    before = contents(folder)

    assert finish(start(**elsewhere))[0] == 0
    # This one is edited after its import, so it neither reads nor writes.
    assert finish(start(edit, **elsewhere))[0] == FUNCTIONS
    assert contents(folder) == before
    assert finish(start(**elsewhere))[0] == FUNCTIONS
    assert len(contents(folder)) == 2 * FUNCTIONS


def test_stale_bytecode_stores_nothing_under_the_key_of_the_new_source(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "src/anynorm")
    source, elsewhere = copy / "_plan/plan.py", {"PYTHONPATH": str(copy.parent)}
    text = source.read_text("utf-8")
    source.write_text(text + "VERSION = 1", "utf-8")
    bytecode = py_compile.compile(
        source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP
    )
    written = source.stat().st_mtime_ns
    source.write_text(text + "VERSION = 2", "utf-8")
    os.utime(source, ns=(written, written))

    assert finish(start("assert anynorm._plan.plan.VERSION == 1", **elsewhere))[0] == FUNCTIONS
    os.unlink(bytecode)
    assert finish(start("assert anynorm._plan.plan.VERSION == 2", **elsewhere))[0] == FUNCTIONS


def test_a_package_without_its_source_has_no_fingerprint(monkeypatch, tmp_path):
    monkeypatch.setattr(_fingerprint, "__file__", str(tmp_path / "_fingerprint.pyc"))

    assert _fingerprint._digest() is None


@posix
def test_the_folder_and_its_entries_are_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        disk_cache.write("key", b"data")
    finally:
        os.umask(umask)

    modes = [path.stat().st_mode & 0o777 for path in (folder.parent, folder, *folder.iterdir())]
    assert modes == [0o700, 0o700, 0o600]


@posix
@pytest.mark.parametrize("fault", ["shared", "another user's"])
def test_a_folder_that_others_could_write_to_is_not_used(monkeypatch, folder, fault):
    disk_cache.write("key", b"data")
    if fault == "shared":
        folder.chmod(0o770)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)

    disk_cache.write("other key", b"data")

    assert disk_cache.read("key") is None
    assert len(contents(folder)) == 1
    assert "unused" in _cli.cache.describe()


def test_the_entries_that_were_used_longest_ago_make_room(monkeypatch, folder):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    folder.mkdir(0o700, parents=True)
    (folder / "unfinished-x.kernel").write_bytes(bytes(100))
    for key in "abc":
        disk_cache.write(key, bytes(1000))
        for path in folder.iterdir():
            os.utime(path, (time.time(), path.stat().st_mtime - 10))

    assert disk_cache.read("a")
    disk_cache.write("d", bytes(1000))

    assert [key for key in "abcd" if disk_cache.read(key)] == ["a", "c", "d"]
    assert len(contents(folder)) == 3


def test_a_read_only_cache_is_read_and_costs_only_time(monkeypatch, folder, run_anew):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    run_anew()
    next(path for path in folder.iterdir() if b"launch" in path.read_bytes()).unlink()
    # Permissions would not stop a test that runs as root.
    for name in ("open", "utime", "replace", "unlink"):
        monkeypatch.setattr(os, name, refuse)

    assert run_anew() == run_anew() == ["launch"]


def test_a_folder_that_cannot_be_made_costs_only_time(folder, run_anew):
    folder.parent.write_text("This is a file.")

    assert run_anew() == run_anew() == BOTH


@posix
def test_a_full_disk_costs_only_time_and_keeps_no_part_of_an_entry(folder):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"

    result = finish(start(full, PYTHONDONTWRITEBYTECODE="1"))

    assert contents(folder) == {}
    assert result == finish(start())


def test_an_empty_variable_turns_it_off(monkeypatch, tmp_path, run_anew):
    monkeypatch.setenv("ANYNORM_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)

    assert run_anew() == run_anew() == BOTH
    assert not list(tmp_path.iterdir())
    assert _cli.cache.describe().startswith("off")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other conventions")
def test_the_default_is_the_users_cache_folder_if_there_is_one(monkeypatch, tmp_path):
    monkeypatch.delenv("ANYNORM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert disk_cache.folder() == tmp_path / ".cache/anynorm/kernels"

    monkeypatch.delenv("HOME")
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 7)  # As with `docker run --user`.
    assert disk_cache.folder() is None


def test_clear_removes_the_entries_and_nothing_else(folder, capsys):
    _cli.main(["cache", "clear"])
    for key in "ab":
        disk_cache.write(key, bytes(1 << 20))
    others = [folder / "notes.txt", folder / "gauss.kernel", folder.parent / "mine.kernel"]
    for path in others:
        path.touch()
    assert _cli.cache.describe().startswith(f"{folder} (2 files of 2.0 MiB")

    _cli.main(["cache", "clear"])

    assert [line[:18] for line in capsys.readouterr().out.splitlines()] == [
        "Removed 0 files of",
        "Removed 2 files of",
    ]
    assert disk_cache.read("a") is None
    assert all(path.exists() for path in others)
