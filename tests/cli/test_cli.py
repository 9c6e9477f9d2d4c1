import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from children import HEED_CTRL_C
from command_line import GPU, ON_CPU, failed_trial, made_up_result, made_up_trial, python, run

import autogemm
from autogemm import Problem, device
from autogemm.cache import store
from autogemm.cache.results import Result
from autogemm.cli import progress
from autogemm.tuning import api
from autogemm.tuning.session import Progress

PLANTED = ("--dtype", "fp32", "--families", "planted")
DECODE = Problem(16, 4096, 4096)


@pytest.fixture
def on_cpu(planted, monkeypatch):
    monkeypatch.setattr(device, "target", lambda arch=None: device.CPU)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(device, "gpus", lambda: ())


@pytest.fixture
def stored(empty_cache, monkeypatch):
    """A win, a tie and a loss, on a GPU that seems to be here."""
    monkeypatch.setattr(device, "gpus", lambda: (replace(GPU, index=0),))
    made_up_result(DECODE, 12.0, made_up_trial("swift", 10.0), failed_trial("bad", "wrong", "[/red] differs"))
    made_up_result(DECODE.with_m(64), 12.0, made_up_trial("level", 11.98))
    made_up_result(DECODE.with_m(512), 20.0, made_up_trial("tardy", 25.0))


def row(text, start):
    (found,) = [line for line in text.splitlines() if line.startswith(start)]
    return " ".join(found.split())


def test_version():
    assert python("-m", "autogemm", "--version") == (0, f"autogemm {autogemm.__version__}\n", "")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tune 4096x4096", "neither a file nor a shape"),
        ("tune [/bold]\x1b[2J", "'[/bold]\\x1b[2J'"),
        ("tune 0x8x8", "m must be"),
        ("tune 8x8x8 --dtype fp64", "dtype must be one of"),
        ("tune 8x8x8 --layout nt", "layout is r or c"),
        ("tune 8x8x8 --batch 0", "batch must be"),
        ("tune 8x8x8 --batch many", "--batch"),
        ("tune 8x8x8 --epilogue bias,swoosh", "swoosh"),
        ("tune 8x8x8 --dtype bf16 --scaling row", "belong to scaled_mm"),
        ("tune 8x8x8 --dtype int8 --scaling mxfp8", "int8 takes tensor or row scales"),
        ("tune 8x8x8 --scaling nvfp4 --arch sm_90a", "has no nvfp4"),
        ("tune 8x8x8 --effort huge --dry-run", "--effort must be one of"),
        ("tune 8x8x8 --budget nan", "--budget must be"),
        ("tune 8x8x8 --budget 0", "--budget must be"),
        ("tune 8x8x8 --families cublas", "unknown family 'cublas'"),
        ("tune 8x8x8 --arch sm_70", "arch must be one of"),
        ("tune 8x8x8 --tokens 1,,2", "--tokens takes"),
        ("tune 8x8x8 --tokens 0", "--tokens takes"),
        ("tune 8x8x8 --tokens 1-9999999999", "--tokens takes"),
        ("tune 8x8x8 --tokens 16", "config.json"),
        ("tune 8x8x8 --tp 0", "--tp must be"),
        ("tune --fastest", "--fastest"),
        ("tune --dtype", "--dtype"),
        ("tuen", "No such command"),
        ("cache wipe", "No such command"),
        ("kernels --dtype fp64", "dtype must be one of"),
        ("show --json --csv", "not both"),
        ("show all", "not a shape"),
    ],
)
def test_bad_input_gets_one_line(command, cause):
    assert run(*command.split(" ")).refused(2, cause)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--dtype torch.float16 --layout RRR --batch 4", {"dtype": "fp16", "layout": "rrr", "batch": 4}),
        ("--epilogue bias,gelu --out-dtype fp32", {"epilogue": "bias,gelu", "out_dtype": "fp32"}),
        ("--scaling mxfp4", {"dtype": "e2m1", "scaling": "mxfp4"}),
        ("--scaling row --fast-accum", {"dtype": "e4m3", "scaling": "row", "fast_accum": True}),
        ("--op gated_linear", {"op": "gated_linear"}),
    ],
)
def test_a_dry_run_lists_each_distinct_problem(flags, keywords, empty_cache):
    listed = run("tune", "16x32x64", "16×32×64", "--dry-run", "--json", *flags.split()).json["problems"]
    assert listed == [Problem(16, 32, 64, **keywords).to_json() | {"count": 2}]
    assert not empty_cache.exists()


def test_the_table_tells_a_win_from_a_tie_and_a_loss(stored):
    status, out, _ = run("tune", "16x4096x4096", "64x4096x4096", "512x4096x4096")
    assert status == 0
    assert row(out, "16x") == "16x4096x4096 bf16 rcr 10.0 53.7 3,382 1.20× ±0.7% hopper swift splits=2"
    assert "same ±0.7% hopper level" in row(out, "64x")
    assert row(out, "512x").endswith("1.00× torch (our best: hopper tardy splits=2, 25.0 µs, 0.80×)")
    assert row(out, "wrong") == "wrong 1 hopper bad: [/red] differs"


def test_tune_measures_and_then_answers_from_the_store(on_cpu, empty_cache, monkeypatch):
    monkeypatch.setenv("PLANTED_FLAWS", "none,skips_last_tile")
    (result,) = run("tune", "24x16x8", *PLANTED, "--json").json["results"]
    assert result["measured"] and result["baseline_us"] >= result["time_us"] > 0
    assert (result["best_generated"]["kernel"], result["failures"]) == ("none", {"wrong": 1})

    is_tool = "event == 'subprocess.Popen' and args[0] != 'ldd'"  # which finds a CUDA build's cuBLASLt
    spy = f"import sys; sys.addaudithook(lambda event, args: {is_tool} and sys.exit('ran one'))"
    check = "assert 'torch' not in sys.modules; sys.exit(status)"
    again = python("-c", f"{spy}; {ON_CPU}; {check}", "tune", "24x16x8", *PLANTED, "--json")
    assert again.json["results"] == [result]


def test_without_a_gpu_it_compiles_and_stores_no_timing(planted, no_gpu, empty_cache):
    tuned = python(
        "-m", "autogemm", "tune", "8x8x8", *PLANTED, PLANTED_DEVICE="cuda", CUDA_VISIBLE_DEVICES=""
    )
    assert tuned.status == 0 and "no NVIDIA GPU was found" in tuned.err
    assert row(tuned.out, "8x8x8") == "8x8x8 fp32 rcr 1 not measured planted none"
    assert run("show", "--json").json == {"results": []}
    assert run("tune", "8x8x8", "--require-gpu").refused(1, "no NVIDIA GPU")


@pytest.mark.parametrize("is_a_range", [False, True])
def test_building_alone_shows_what_was_built_and_fails_if_nothing_was(
    is_a_range, on_cpu, empty_cache, monkeypatch, tmp_path
):
    (table := tmp_path / "layers.csv").write_text("n,k\n8,8\n")
    command = "tune", *((table, "--tokens", "1-8") if is_a_range else ("8x8x8",)), "--compile-only"
    assert row(run(*command, *PLANTED).out, "8x8x8") == "8x8x8 fp32 rcr 1 not measured planted none"
    monkeypatch.setenv("PLANTED_FLAWS", "does_not_compile")
    status, out, err = run(*command, *PLANTED)
    assert status == 1 and "nothing was built" in out and "no_such_function" in err
    status, _, err = run(*command, "--families", "planted")
    assert status == 1 and "no chosen family has a kernel" in err


def test_only_the_budget_excuses_a_missing_measurement(stored, monkeypatch):
    status, _, err = run("tune", "8x8x8", "--budget", "0.001")
    assert status == 0 and "0 of 1 problem measured" in err
    unmeasured = Result(Problem(8, 8, 8), GPU.name, GPU.arch)
    monkeypatch.setattr(api, "run_each", lambda work, *_, **__: {device: [unmeasured] for device in work})
    status, _, err = run("tune", "8x8x8", "--budget", "600")
    assert status == 1 and "could not measure 8x8x8" in err


def test_ctrl_c_ends_a_tune_quietly(planted, empty_cache):
    command = [sys.executable, "-c", f"{HEED_CTRL_C}; {ON_CPU}; exit(status)", "tune", "8x8x8", *PLANTED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        while not (empty_cache / "scratch").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out, err.strip()) == (130, b"", b"")


@pytest.mark.parametrize("shapes", [1, 2000])
def test_a_closed_pipe_gives_no_traceback(shapes):
    read, write = os.pipe()
    os.close(read)
    command = [
        sys.executable,
        "-m",
        "autogemm",
        "tune",
        "--dry-run",
        *(f"{m + 1}x8x8" for m in range(shapes)),
    ]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (1, b"")


def test_progress_in_a_log_is_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_EVERY_SECONDS", 0.01)
    with progress.observer() as observe:
        observe(GPU, Progress(searches=4, searched=1, kernels=9, built=3, timed=2, problem=DECODE))
        time.sleep(0.3)
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.endswith("1/4 searches, 3/9 kernels built, 2 candidates tried, at 16x4096x4096 bf16 rcr")


def test_a_terminal_gets_colours_and_no_markup(stored):
    ours, theirs = pty.openpty()
    gpus = "device.gpus = lambda: (dataclasses.replace(GPU, index=0),)"
    script = f"import dataclasses; from command_line import *; {gpus}; cli.main()"
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"}
    subprocess.run(
        [sys.executable, "-c", script, "tune", "16x4096x4096"],
        stdout=theirs,
        stderr=theirs,
        env=environment | {"TERM": "xterm", "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    os.close(theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert "starting" in shown and "\x1b[32m1.20×" in shown and "[/red] differs" in shown


def test_kernels_lists_each_once(on_cpu, monkeypatch):
    monkeypatch.setenv("PLANTED_FLAWS", "none,slow")
    listed = run("kernels", *PLANTED, "--json").json["kernels"]
    assert [(k["family"], k["kernel"]) for k in listed] == [("planted", "none"), ("planted", "slow")]
    assert "2 kernels for fp32 rcr" in run("kernels", *PLANTED).err


def test_show_marks_stale_results(stored):
    made_up_result(DECODE.with_m(1), 9.0, made_up_trial("aged", 8.0), templates="older")
    assert [r["stale"] for r in run("show", "--json").json["results"]] == [True, False, False, False]
    assert "(stale)" in row(run("show").out, "1x")


def test_show_lists_the_trials_of_one_problem(stored):
    (result,) = run("show", "16x4096x4096", "--trials", "--json").json["results"]
    assert [(t["stage"], t["time_us"], t["failure"]) for t in result["trials"]] == [
        ("final", 10.0, None),
        ("final", 12.0, None),
        ("screen", 10.0, None),
        ("screen", None, "wrong"),
    ]
    assert "hopper bad: [/red] differs" in run("show", "16x4096x4096", "--trials").out
    assert run("show", "1x2x3").refused(1, "no result is stored for 1x2x3")


def test_show_names_no_winner_for_an_interrupted_search(empty_cache):
    store.save(GPU.model, Result(DECODE, GPU.name, GPU.arch, trials=(made_up_trial("screened", 5.0),)))
    (result,) = run("show", "--json").json["results"]
    assert (result["measured"], result["best_generated"], result["candidates"]) == (False, None, 1)
    assert "not measured" in run("show").out


def test_csv_holds_no_formula(empty_cache):
    made_up_result(DECODE, 12.0, made_up_trial("=1+1", 10.0), failed_trial("@x", "crash", "-2,\n3"))
    (result,) = csv.DictReader(io.StringIO(run("show", "--csv").out))
    assert (result["m"], result["kernel"], result["speedup"]) == ("16", "'=1+1 splits=2", "1.2")
    *_, failed = csv.DictReader(io.StringIO(run("show", "--csv", "--trials").out))
    assert (failed["kernel"], failed["detail"]) == ("'@x", "'-2,\\n3")


def test_a_wrong_setting_or_dtype_is_refused_before_any_work_is_announced(monkeypatch):
    assert run("tune", "16x64x64", "--scaling", "row", "--arch", "sm_80").refused(2, "has no fp8")
    monkeypatch.setenv("AUTOGEMM_MODE", "chilly")
    assert run("tune", "16x64x64").refused(2, "AUTOGEMM_MODE must be one of")


def test_a_dry_run_counts_a_file_and_names_what_it_skips(tmp_path):
    (tmp_path / "[a].csv").write_text("m,n,k,dtype\n16,64,64,\n17,64,64,\n16,64,64,\n16,64,64,fp64\n")
    ran = run("tune", tmp_path / "[a].csv", "16x64x64", "--dtype", "fp16", "--dry-run", "--json")
    assert [(p["m"], p["dtype"], p["count"]) for p in ran.json["problems"]] == [
        (16, "fp16", 3),
        (17, "fp16", 1),
    ]
    assert (
        list(ran.json["skipped"].values()) == [1] and "[a].csv: 2 distinct" in ran.err and "fp64" in ran.err
    )


def test_a_range_of_tokens_asks_for_tables(tmp_path, empty_cache):
    (tmp_path / "layers.csv").write_text("n,k\n64,32\n")

    def listed(*arguments):
        problems = run("tune", *arguments, "--dry-run", "--json").json["problems"]
        return [(each.get("first"), each["m"], each["n"], each.get("varies")) for each in problems]

    assert listed(tmp_path / "layers.csv", "--tokens", "1-4096") == [(1, 4096, 64, "m")]
    assert listed(tmp_path / "layers.csv", "--tokens", "16, 5-90") == [(None, 16, 64, None), (5, 90, 64, "m")]
    assert listed("8x24x8", "--tokens", "2-9") == [(None, 8, 24, None), (2, 9, 24, "m")]
    assert run("tune", "8x8x8", "--tokens", "9-2").refused(2, "--tokens takes")


def test_a_file_with_its_own_sizes_counts_once_whatever_the_tokens(tmp_path, empty_cache):
    (tmp_path / "layers.csv").write_text("m,n,k,count\n8,64,32,3\n")
    listed = run("tune", tmp_path / "layers.csv", "--tokens", "1-4,9-20", "--dry-run", "--json").json
    assert [(each["m"], each["count"]) for each in listed["problems"]] == [(8, 3)]


def test_tokens_and_tp_reach_a_config(tmp_path, empty_cache):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 512, **sizes}))
    listed = run(
        "tune", tmp_path / "config.json", "--tokens", "2,16", "--tp", "2", "--dry-run", "--json"
    ).json
    assert {(2, 256, 512), (16, 256, 512)} <= {(p["m"], p["n"], p["k"]) for p in listed["problems"]}

    tokens = ",".join(map(str, range(100, 140)))
    planned = run("tune", tmp_path / "config.json", "--tokens", tokens, "--budget", "0.001", "--json").json
    assert {result["problem"]["m"] for result in planned["results"]} == set(range(100, 140))


def test_a_file_is_folded_and_a_shape_is_not(stored, tmp_path):
    (tmp_path / "many.csv").write_text("m,n,k\n" + "".join(f"{m},64,64\n" for m in range(300, 500)))
    ran = run("tune", tmp_path / "many.csv", "401x64x64", "400x64x64", "--budget", "0.001", "--json")
    assert [result["problem"]["m"] for result in ran.json["results"]] == [401, 400]


def test_rows_that_the_gpu_cannot_run_are_skipped(no_gpu, tmp_path, empty_cache):
    (tmp_path / "mixed.csv").write_text("m,n,k,dtype\n16,64,64,e4m3\n16,64,64,bf16\n")
    ran = run("tune", tmp_path / "mixed.csv", "--arch", "sm_80", "--budget", "0.001", "--json")
    assert [result["problem"]["dtype"] for result in ran.json["results"]] == ["bf16"]
    assert "Skipped 1 problem" in ran.err and "has no fp8" in ran.err
