"""The benchmark's way on a GPU: rehearsed in Triton's interpreter, and timed on a mock device."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from anynorm._bench import cases, gpu, race, report, results
from anynorm._bench.contender import Settings
from anynorm._bench.truth import Truth
from anynorm._bench.worker import Failure, GpuServer
from anynorm._cli import main
from benchmarks.cpu import goals

from .test_bench import bench, table_row

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux alone")

CUDA = Settings(threads=1, rounds=2, peers=("eager",), onednn=None, quick=False, device="cuda")
INTERPRETER = replace(CUDA, device="interpreter")
CARD = SimpleNamespace(
    name="A mock card",
    major=9,
    minor=0,
    multi_processor_count=132,
    L2_cache_size=50 << 20,
    total_memory=8 << 30,
)


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: CARD)
    monkeypatch.setattr(gpu, "why_no_gpu_kernels", lambda device: None)


class Stream:
    """A device that works through its queue, and the host's clock. Time passes only by calls."""

    def __init__(self, monkeypatch):
        self.now = self.free_at = 0.0
        stream = self

        class Event:
            def __init__(self, enable_timing):
                pass

            def record(self):
                self.time = max(stream.now, stream.free_at)

            def query(self):
                return self.time <= stream.now

            def synchronize(self):
                stream.now = max(stream.now, self.time)

            def elapsed_time(self, end):
                return (end.time - self.time) * 1e3

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.launch(0, cycles / 2e9))
        monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def launch(self, on_host, on_device):
        self.now += on_host
        self.free_at = max(self.now, self.free_at) + on_device


@pytest.mark.parametrize(("on_host", "on_device"), [(50e-6, 3e-6), (5e-6, 900e-6)])
def test_the_device_and_the_host_are_timed_apart(monkeypatch, on_host, on_device):
    stream = Stream(monkeypatch)
    rotation = gpu.Rotation([lambda: stream.launch(on_host, on_device)] * 3, CUDA)

    assert [rotation.turn(), rotation.turn()] == pytest.approx([on_device] * 2)
    assert rotation.host_seconds == pytest.approx([on_host] * 2)


def test_a_turn_is_taken_again_if_the_device_caught_up_with_the_host(monkeypatch):
    stream, on_host = Stream(monkeypatch), [10e-6] * gpu.CALLS + [90e-6] * 2 * gpu.CALLS
    rotation = gpu.Rotation([lambda: stream.launch(on_host.pop(0), 1e-6)], CUDA)

    assert rotation.turn() == pytest.approx(1e-6)


def test_operands_rotate_until_they_have_left_the_cache(card):
    texts = "layer 1x768", "layer 4096x1024", "layer 65536x4096"

    assert [gpu.sets_of_operands(cases.parse(text), CUDA) for text in texts] == [gpu.CALLS, 7, 2]


class MockProcess:
    """Gives right results and made-up times. A fault in `rms` spoils anynorm's CUDA context."""

    def __init__(self, name, settings, allocator):
        self.name = name
        self.restart()

    def restart(self):
        self.is_spoiled, self.answer = False, ""

    def send(self, method, *arguments):
        seconds = {"anynorm": 2e-6, "eager": 6e-6, "copy": 1e-6}[self.name]
        self.answer = {"time": seconds, "host_times": [10 * seconds]}.get(method)
        if method == "prepare":
            self.is_spoiled |= self.name == "anynorm" and arguments[0].case.op == "rms"
            self.answer = {"only": Truth(arguments[0].case).expected}
        if self.is_spoiled:
            self.answer = Failure("an illegal memory access")

    def receive(self):
        return self.answer

    def ask(self, method, *arguments):
        self.send(method, *arguments)
        return self.answer

    def close(self):
        pass


@pytest.fixture
def mock_contenders(card, monkeypatch):
    monkeypatch.setattr(race, "Process", MockProcess)
    monkeypatch.setattr(cases, "_FILLED_BYTES", 1024)


def test_a_spoiled_context_loses_one_case_and_the_file_tells_the_rest(
    mock_contenders, tmp_path, capsys
):
    given = "--case=rms 32x8 float64", "--case=layer 2x8 float64"

    with pytest.raises(SystemExit, match="anynorm failed on a case"):
        bench(tmp_path, "--device=cuda", "--peers=eager", *given)

    printed, path = capsys.readouterr().out, tmp_path / "results.json"
    assert report.report(report.load(path)) + "\n" == printed
    assert printed.startswith("A mock card, hosted by ")
    assert "anynorm, rms 32x8 contiguous float64 forward: an illegal memory access" in printed
    assert table_row(printed.partition("on the host")[2], "layer 2x8")[1:] == [
        *("20.0", "60.0", "10.0")
    ]
    assert table_row(printed, "plain, filled")[1:9] == [
        *("layer 16x8 contiguous float64 forward", "2.0", "1.0", "eager", "6.0"),
        *("3.00", "3.00", "50%"),
    ]
    with pytest.raises(SystemExit):
        goals.main([str(path)])
    assert "results of a GPU" in capsys.readouterr().err


def test_the_file_is_stored_after_each_case(mock_contenders, tmp_path, monkeypatch):
    def measure(case, *arguments, **options):
        if case.op == "batch":
            stored.extend(results.read(tmp_path / "results.json")["rows"])
        original(case, *arguments, **options)

    stored, original = [], race._measure
    monkeypatch.setattr(race, "_measure", measure)
    given = "--case=layer 2x8 float64", "--case=batch 4x8 float64"

    bench(tmp_path, "--device=cuda", "--quick", "--peers", *given)

    assert [sorted(row["contenders"]) for row in stored] == [["anynorm", "copy"], []]


def test_a_filled_case_is_left_out_if_the_card_cannot_hold_it(card):
    found = results.new(CUDA)
    listed = [cases.parse("layer 8x1024"), cases.parse("layer 8x1024 residual gate relu both")]

    next(race.run(listed, CUDA, found))

    assert [row["case"] for row in found["rows"][2:]] == [str(cases.filled(listed[0]))]


def test_a_filled_case_is_validated_but_for_the_sums_over_all_of_it(monkeypatch):
    monkeypatch.setattr(cases, "_FILLED_BYTES", 1024)
    case = cases.parse("layer 2x8 both")

    assert set(Truth(case).expected) == {"y", "dx", "dweight", "dbias"}
    assert set(Truth(cases.filled(case)).expected) == {"y", "dx"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device=cuda"], "PyTorch .* finds no GPU"),
        (["--device=cuda", "--peers", "jax"], "jax is not a peer with --device cuda"),
        (["--peers", "liger"], "liger is not a peer with --device cpu"),
        (["--device=interpreter"], "give a small --case"),
    ],
)
def test_what_cannot_run_is_named(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    with pytest.raises(SystemExit, match=message):
        main(["bench", *arguments])


def test_nothing_is_timed_where_triton_cannot_work(card, monkeypatch):
    monkeypatch.setattr(gpu, "why_no_gpu_kernels", lambda device: "Triton is not installed")

    with pytest.raises(SystemExit, match="no kernel can run, since Triton is not installed"):
        main(["bench", "--device=cuda"])


def triton_sqrt(x):
    return sys.modules["triton.language"].sqrt(x)


def validated(name, text):
    server, right = GpuServer(), Truth(cases.parse(text))
    server.start(name, replace(INTERPRETER, threads=torch.get_num_threads()), warm=False)
    (found,) = server.prepare(right.sample, None).values()
    return race._verdict(name, found, right)


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is not installed")
@pytest.mark.parametrize(
    "text", ["layer 2x3x8", "rms 2x3x8", "rms 2x3x8 pre_add", "group 2x8x4 groups=8"]
)
def test_liger_does_the_same_work(text, monkeypatch):
    # The interpreter lacks CUDA's library of functions.
    for module in ("layer_norm", "rms_norm", "fused_add_rms_norm", "group_norm"):
        monkeypatch.setattr(f"liger_kernel.ops.{module}.rsqrt", lambda x: 1 / triton_sqrt(x))

    verdict = validated("liger", f"{text} both")

    assert verdict.get("error", 1) < 1e-5, verdict


@pytest.mark.slow
def test_it_can_be_rehearsed_in_the_interpreter(tmp_path):
    texts = "batch 2x8x2x2 channels_last residual relu both", "rms 3x8 bfloat16 pre_add int8"

    found = bench(tmp_path, "--device=interpreter", *(f"--case={text}" for text in texts))

    assert found["machine"]["gpu"] == "Triton's interpreter"
    for row in found["rows"]:
        for name in ("anynorm", "eager", "compile", "copy"):
            times = row["contenders"][name]
            assert times.get("default") and len(times["host"]) == len(times["default"]), row
