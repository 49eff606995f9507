import ctypes.util
import json
import os
import re
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from anynorm._bench import cases, data, limit, ours, race, report, results, truth
from anynorm._bench.contender import CPU_PEERS, OURS, Settings
from anynorm._bench.process import Process
from anynorm._bench.worker import Failure, Server
from anynorm._cli import main
from benchmarks.cpu import goals

FORMAT_1 = Path(__file__).parent / "bench_format_1.json"
SETTINGS = Settings(threads=2, rounds=1, peers=None, onednn=None, quick=True)
# Between them, every norm, layout and fusion.
SMALL = [
    "layer 2x3x5x8 last axis strided pre_add",
    "layer 2x5x8 modulation",
    "layer 2x5x8 pre_add residual",
    "rms 7x8 gelu",
    "group 2x8x3x5 groups=2 channels_last broadcast pre_add silu",
    "group 2x8x15 groups=8 leaky_relu",
    "instance 1x8x3x5 no_affine prelu",
    "batch 3x8x3x5 channels_last residual relu",
    "batch eval 3x8x3x5 relu6",
]
HIDE_THE_PEERS = """
from importlib.machinery import PathFinder
find, hidden = PathFinder.find_spec, ("torch", "jax", "onnxruntime", "openvino")
PathFinder.find_spec = lambda name, *more: None if name in hidden else find(name, *more)
"""


def bench(tmp_path, *arguments):
    path = tmp_path / "results.json"
    main(["bench", *arguments, "--rounds", "2", "--output", str(path)])
    return results.read(path)


def table_row(text, start):
    """The cells of the first row that starts so."""
    line = next(line for line in text.splitlines() if line.startswith(f"| {start}"))
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_each_workload_can_be_given_by_its_description():
    for case in cases.load():
        assert cases.parse(str(case)) == replace(case, source="")


def test_words_select_whole_words():
    assert {case.dtype for case in cases.select(["float16"])} == {"float16"}
    assert [case.shape for case in cases.select(["memory", "wav2vec2"])] == [(1, 512, 31999)]


@pytest.mark.parametrize(
    ("text", "arrays"),
    [
        ("layer 4x8", 2),
        ("layer 4x8 both", 2 + 3),
        ("layer 4x8 pre_add both", 4 + 4),
        ("batch 4x8 residual both", 3 + 3),
        ("batch 4x8 residual relu both", 3 + 5),
        ("batch 2x8x2 broadcast pre_add", 2),
    ],
)
def test_a_case_moves_only_what_it_must(text, arrays):
    assert cases.parse(text).bytes_moved == arrays * 4 * 8 * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "layer"], "must name a norm and a shape"),
        (["--case", "layer 4x0"], "'4x0' is not a shape"),
        (["--case", "layer 4x8 relu silu"], "both 'relu' and 'silu'"),
        (["--case", "group 4x8x2"], "takes groups=N"),
        (["--case", "group 4x8x2 groups=3"], "must divide"),
        (["--case", "instance 4x8"], "more than one value"),
        (["--case", "rms 4x8x2 channels_last"], "channels_last is not for"),
        (["tiny", "memory"], "no workload has"),
        (["tiny", "--output", "/no/such/file"], "writable directory"),
        (["--show", __file__], "is not JSON"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["bench", *arguments])


@pytest.mark.parametrize("text", SMALL)
def test_the_truth_in_pieces_is_the_truth(text, monkeypatch):
    case = cases.parse(f"{text} float64 both")
    monkeypatch.setattr(truth, "PIECE_VALUES", 64)
    pieces = truth.Truth(case)
    whole = ours.numpy_step(case, pieces.sample.inputs(), backend="reference")

    found = pieces.sample.of(whole.read(whole.run()))

    assert found.keys() == pieces.expected.keys()
    assert pieces.error(found) < 1e-13


@pytest.mark.parametrize("name", ["y", "dx", "dweight", "dresidual", "var"])
@pytest.mark.parametrize("change", [1, np.nan])
def test_one_wrong_value_costs_a_peer_its_time(name, change):
    right = truth.Truth(cases.parse("batch 3x8x5 residual relu both"))
    found = {key: values.copy() for key, values in right.expected.items()}
    assert race._verdict("jax", found, right) == {"error": 0}

    found[name].flat[-1] += change

    verdict = race._verdict("jax", found, right)
    assert verdict["failure"].startswith("wrong")
    json.dumps(verdict, allow_nan=False)


def test_only_anynorm_is_held_to_its_promise():
    right = truth.Truth(cases.parse("layer 3x8"))
    sloppy = {"y": right.expected["y"].astype(np.float32) + np.float32(1e-4)}

    assert "failure" not in race._verdict("eager", sloppy, right)
    assert "values are off" in race._verdict("anynorm", sloppy, right)["failure"]


@pytest.mark.parametrize("form", ["ordinary stores", "non-temporal stores"])
def test_the_limit_reads_and_writes_every_byte(form, monkeypatch):
    monkeypatch.setattr(limit, "_RUN_BYTES", 1)
    case = cases.parse("batch 7x11x5 residual relu both")
    step = limit.Limit(replace(SETTINGS, threads=3)).build(case, {}, form)
    t = step.read(None)
    for name in ("x", "residual", "dy"):
        t[name][:] = np.random.default_rng(len(name)).integers(256, size=t[name].size)

    step.run()

    assert t["x"].size >= case.input_bytes
    np.testing.assert_array_equal(t["y"], t["x"] ^ t["residual"])
    for name in ("dx", "dresidual"):
        np.testing.assert_array_equal(t[name], t["x"] ^ t["residual"] ^ t["dy"])


@pytest.mark.parametrize("text", SMALL)
def test_every_form_of_onnx_runtime_is_right(text):
    pytest.importorskip("onnxruntime")
    server, right = Server(), truth.Truth(cases.parse(text))
    server.start("onnxruntime", SETTINGS, warm=False)

    answer = server.prepare(right.sample, None)

    assert len(answer) > 1
    for form, found in answer.items():
        assert not isinstance(found, Failure) and right.error(found) < 1e-5, (form, found)


# The tests never import OpenVINO themselves: a plain import would report itself over the network.
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")


@needs_openvino
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_form_of_openvino_is_right(dtype):
    with closing(Process("openvino", SETTINGS, "default")) as process:
        assert not isinstance(version := process.receive(), Failure), version
        for text in SMALL:
            right = truth.Truth(cases.parse(f"{text} {dtype}"))
            tolerance = 1e-5 if dtype == "float32" else right.tolerance

            answer = process.ask("prepare", right.sample, None)

            assert "written out" in answer, answer
            for form, found in answer.items():
                assert not isinstance(found, Failure), (text, form, found)
                assert right.error(found) < tolerance, (text, form)


@needs_openvino
def test_openvino_is_timed_forward_only_and_without_its_telemetry(tmp_path, monkeypatch):
    imported = tmp_path / "imported"
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(imported)!r}, 'w').close()")
    (tmp_path / "sitecustomize.py").write_text(HIDE_THE_PEERS.replace(', "openvino"', ""))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    texts = "layer 4x8", "layer 4x8 both", "layer 4x8 float64"

    found = bench(tmp_path, "--quick", "--peers=openvino", *(f"--case={text}" for text in texts))

    forward, both, double = (row["contenders"]["openvino"] for row in found["rows"])
    assert forward["error"] < 1e-5 and len(forward[found["allocators"][0]]) == 2
    assert both == {"failure": "it has no backward pass"}
    assert double == {"failure": "it does not compute in float64"}
    assert not imported.exists()


@pytest.mark.parametrize("text", SMALL)
def test_eager_pytorch_does_the_same_work(text):
    pytorch = pytest.importorskip("anynorm._bench.pytorch")
    case = cases.parse(f"{text} both")
    right = truth.Truth(case)
    t = pytorch.tensors(case, right.sample.inputs())
    step = pytorch.step(case, t, pytorch.eager(case, t))

    assert right.error(right.sample.of(step.read(step.run()))) < 1e-5
    assert t["x"].stride() == tuple(s // 4 for s in data.inputs(case)["x"].strides)


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["compile", "jax", "onednn"])
def test_the_other_peers_do_the_same_work(peer, tmp_path):
    if peer == "onednn" and not ctypes.util.find_library("dnnl"):
        pytest.skip("oneDNN is not on the loader's path")
    if peer == "jax" and not find_spec("jax"):
        pytest.skip("JAX is not installed")
    # oneDNN 3.13 gets RMS norm's gradient wrong.
    texts = [*SMALL, *(f"{text} both" for text in SMALL if "rms" not in text or peer != "onednn")]

    found = bench(tmp_path, "--quick", "--peers", peer, *(f"--case={text}" for text in texts))

    for row in found["rows"]:
        for name in ("anynorm", peer):
            assert row["contenders"][name].get("error", 1) < 1e-5, row


@pytest.mark.slow
def test_it_runs_with_numpy_alone(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(HIDE_THE_PEERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)

    found = bench(tmp_path, "--case", "layer 400x256 both")

    (row,) = found["rows"]
    assert set(found["absent"]) >= set(CPU_PEERS) - {"onednn"}
    assert row["contenders"]["anynorm"]["form"] == "NumPy arrays"
    assert row["contenders"]["anynorm"]["error"] < 2e-6
    for allocator in found["allocators"]:
        assert all(results.seconds(row, name, allocator) for name in (*OURS, "limit"))
    if found["machine"]["cores"] > 1:
        assert [len(row["threads"][count]) for count in "12"] == [2, 2]
    printed = capsys.readouterr().out
    main(["bench", "--show", str(tmp_path / "results.json")])
    assert row["case"] in printed and capsys.readouterr().out == printed


@pytest.mark.slow
def test_the_scaling_checks_can_be_skipped(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(HIDE_THE_PEERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    found = bench(tmp_path, "--case", "layer 400x256", "--no-scaling", "--peers")

    (row,) = found["rows"]
    assert "threads" not in row and results.seconds(row, "anynorm", "default")


def test_a_peer_that_is_asked_for_must_start(tmp_path):
    with pytest.raises(SystemExit, match=r"onednn did not start.*nowhere"):
        bench(tmp_path, "tiny", "--peers", "onednn", "--onednn", str(tmp_path / "nowhere"))

    assert not (tmp_path / "results.json").exists()


def test_a_process_measures_scratch_and_outlives_a_crash():
    with closing(Process("limit", SETTINGS, "default", recycle=False)) as process:
        process.receive()
        process._child.kill()
        assert "its process ended" in process.ask("time", "only")
        process.revive()

        found = process.ask("grow", cases.parse("batch 2x4096x4 channels_last"))

    # The kernel's own tables have at least a float for each channel; the output is not scratch.
    assert all(4096 < scratch < 10 * 2 * 4096 * 4 * 4 for scratch in found["scratch"]), found


def test_results_of_format_1_open(capsys):
    main(["bench", "--show", str(FORMAT_1)])

    text = capsys.readouterr().out
    assert table_row(text, "plain, cache")[2:] == [
        *("100", "96.8", "onednn", "90.0", "0.90", "4.00", "80%", "1e-07", "")
    ]
    assert "onnxruntime, rms 1x1x576 contiguous float32 forward: it has no CPU kernel" in text
    assert table_row(text, "layer 8192x4096")[3] == "wrong (3e-01)"
    assert table_row(text, "layer 8192x4096 contiguous float32 forward | 10,000 |")[3] == "12.0"


def test_the_projects_own_script_holds_a_run_to_the_goals(capsys):
    goals.main([str(FORMAT_1)])

    text = capsys.readouterr().out
    assert table_row(text, "`plain` rows")[1:4] == ["≥ 2.2x", "1.50x", "missed"]  # Of 0.9 and 2.5.
    assert table_row(text, "Cache- and memory")[2:5] == [
        "2.50x",
        "incomplete",
        "1 of 1, 1 not measured",
    ]
    assert table_row(text, "Memory-sized: time")[1:4] == ["≤ 1.1x", "2.00x", "missed"]


def faster_on_avx512():
    """The stored results, as if anynorm were 1.25 times as fast and had no page faults."""
    found = results.read(FORMAT_1)
    found["machine"]["vector_bits"] = 512
    for row in found["rows"]:
        times = [results.seconds(row, "anynorm", "warm") / 1.25]
        row["contenders"] |= {name: {"warm": times, "default": times} for name in OURS}
    return found


def test_the_goals_follow_the_vector_width():
    found = faster_on_avx512()
    wide = goals.table(found)
    found["machine"]["vector_bits"] = 256

    assert table_row(wide, "`plain` rows")[1:4] == ["≥ 1.8x", "1.88x", "met"]
    assert table_row(wide, "Cache- and memory")[2:5] == ["1.12x", "met", "2 of 2"]
    assert table_row(wide, "Memory-sized: time")[2:4] == ["1.00x", "met"]
    assert table_row(goals.table(found), "`plain` rows")[1:4] == ["≥ 2.2x", "1.88x", "missed"]


def test_a_run_records_the_variables_that_limit_instruction_sets(monkeypatch):
    limits = {
        "ANYNORM_POOL_MB": "0",
        "ATEN_CPU_CAPABILITY": "avx2",
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    }
    for name, value in limits.items():
        monkeypatch.setenv(name, value)

    found = results.new(SETTINGS)

    assert limits.items() <= found["environment"].items() and "PATH" not in found["environment"]
    assert "ONEDNN_MAX_CPU_ISA=AVX2" in report.setting(found)


def test_like_for_like_spares_autograd_only_against_peers_without_it():
    def row(**times):
        return {"contenders": {name: {"warm": [time]} for name, time in times.items()}}

    ours = {"anynorm": 4, "direct": 2}

    assert results.like_for_like(row(**ours, eager=12, onednn=3), "warm") == 1.5
    assert results.like_for_like(row(**ours, eager=5, onednn=3), "warm") == 1.25
    assert results.speedup(row(**ours, eager=5, onednn=3), "warm") == 0.75


def test_a_later_format_is_refused(tmp_path):
    (path := tmp_path / "later.json").write_text('{"format": 2, "rows": []}')

    with pytest.raises(SystemExit, match="format 2"):
        main(["bench", "--show", str(path)])


def places(value, path=()):
    """The path of every value inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize(
    "wrong", [..., None, "text", "\ud800", True, 0, -1, 10**400, float("nan"), [], [[]], {}],
    ids=lambda wrong: ascii(wrong)[:8],
)  # fmt: skip
def test_a_damaged_file_is_shown_or_refused_in_one_line(wrong, tmp_path):
    path, stored, refused = tmp_path / "damaged.json", FORMAT_1.read_text(), 0
    for *parents, key in places(json.loads(stored)):
        parent = damaged = json.loads(stored)
        for each in parents:
            parent = parent[each]
        if wrong is ...:
            del parent[key]
        else:
            parent[key] = wrong
        path.write_text(json.dumps(damaged))

        try:
            found = report.load(path)
        except ValueError as error:
            refused += 1
            assert str(error).startswith(str(path)) and "\n" not in str(error)
        else:
            assert report.report(found).encode()
    assert refused > 30


@pytest.mark.parametrize("time", [0, -1, float("nan"), float("inf")])
def test_an_impossible_time_is_not_shown(time, tmp_path):
    damaged = results.read(FORMAT_1)
    damaged["rows"][0]["contenders"]["anynorm"]["warm"].append(time)
    (path := tmp_path / "damaged.json").write_text(json.dumps(damaged))

    with pytest.raises(SystemExit, match=r"is damaged: .* is not a list of times"):
        main(["bench", "--show", str(path)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "not written by anynorm bench"),
        ('{"format": 1}', "is damaged: it lacks the key 'allocators'"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=["list", "only a format", "deep"],
)
def test_other_json_is_refused(text, message, tmp_path):
    (path := tmp_path / "other.json").write_text(text)

    with pytest.raises(SystemExit, match=message):
        main(["bench", "--show", str(path)])


def test_the_chart_and_the_tables_show_both_instruction_sets_and_a_loss(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    from benchmarks.cpu import publish

    page, wide = tmp_path / "performance.md", tmp_path / "wide.json"
    results.write(faster_on_avx512(), wide)
    page.write_text(
        "Before\n<!-- bench: means -->\nstale\n<!-- /bench -->\n"
        "Between\n<!-- bench: losses -->\n<!-- /bench -->\nAfter\n"
    )

    publish.main([str(wide), str(FORMAT_1), "--docs", str(tmp_path)])

    pattern = r"Before\n<!-- bench: means -->\n(\|.*)Between\n(.*)\n<!-- /bench -->\nAfter\n"
    means, losses = re.fullmatch(pattern, page.read_text(), re.S).groups()
    assert table_row(means, "AVX-512")[1:3] == ["warm", "1.88x"]
    assert table_row(means, "AVX2")[1:3] == ["warm", "1.50x"]
    assert table_row(losses, "AVX2")[1:5] == ["layer 8x197x768 f32", "warm", "oneDNN", "0.90x"]
    assert "AVX-512" not in losses
    chart = (tmp_path / "speed.svg").read_text()
    assert "0.90x oneDNN" in chart and "1.12x oneDNN" in chart
    with pytest.raises(SystemExit):
        publish.main([str(wide), str(wide), "--docs", str(tmp_path)])
    assert "second run for AVX-512" in capsys.readouterr().err


def test_the_sweep_is_seeded_and_its_cases_run():
    pytest.importorskip("torch")
    from benchmarks.cpu import sweep

    drawn = sweep.sample(300, 0)

    assert drawn == sweep.sample(300, 0) != sweep.sample(300, 1)
    assert {case.op for case in drawn.values()} == set(cases.OPS)
    assert len(sweep.measure(cases.parse("layer 4x8"))) == 2
