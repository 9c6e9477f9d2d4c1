"""`tune` on real Ray, with nodes that each have a cache of their own."""

import contextlib
import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import children
import pytest
import ray
from children import WatchedNvcc, wait_until
from command_line import python
from cutlass_copies import relabelled_copy
from fake_cuda import fake_driver, fake_nvcc

import autogemm
from autogemm import Problem, families
from autogemm.cache import binaries, store
from autogemm.cache.results import Trial
from autogemm.device import CPU
from autogemm.tuning import client
from autogemm.tuning.ray import machines_at
from autogemm.tuning.ray.connection import connected

SHAPES = ["33x40x16", "65x40x16", "97x40x16", "129x40x16"]
FLAGS = ["--dtype=fp32", "--effort=quick"]
# Its typical card is the CPU, so that a cluster with no GPU builds the planted family too.
MAIN = """
import sys
from autogemm import cli
from autogemm import device
device.target = lambda arch=None: device.CPU
sys.exit(cli.main())
"""


def tune(cluster, *words):
    return python("-c", MAIN, "tune", *FLAGS, "--ray", cluster.address, *words)


def start(cluster, *words):
    return children.start(MAIN, "tune", *FLAGS, "--ray", cluster.address, *words)


def by_name(printed):
    return {node["name"]: node for node in printed["nodes"]}


def watched(folder):
    folder.mkdir()
    return WatchedNvcc(folder)


def kernels():
    return {path.stem for path in binaries.folder().glob("*.json")}


def test_nodes_build_a_gpu_times_and_all_comes_back(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("PLANTED_FLAWS", "none,slow,faults,imprecise,does_not_compile")
    compiler = watched(tmp_path / "theirs")
    ours = watched(tmp_path / "ours")
    builders = [cluster.add(name, AUTOGEMM_NVCC=compiler.path) for name in ("a", "b")]
    timer = cluster.add("gpu", cores=0, gpu="Card X")
    monkeypatch.setenv("AUTOGEMM_NVCC", str(ours.path))

    ran = tune(cluster, *SHAPES[:2], "--json")
    assert "Ray: 3 nodes, with 2 cores and 1 × Card X." in ran.err
    for result in ran.json["results"]:
        assert (result["measured"], result["gpu"]) == (True, "Card X")
        assert result["best_generated"]["kernel"] == "none"
        assert result["failures"] == {"crash": 1, "wrong": 1, "compile": 1}
    nodes = by_name(ran.json)
    assert ours.builds == 0
    assert nodes["a"]["built"] + nodes["b"]["built"] == 5 == sum(len(node.kernels) for node in builders)
    assert builders[0].kernels | builders[1].kernels == kernels()
    assert (nodes["gpu"]["built"], nodes["gpu"]["timed"], len(timer.kernels)) == (0, 8, 4)
    assert not list(cluster.folder.glob("*/results"))
    best = store.load("card-x-1sm", Problem(33, 40, 16, dtype="fp32")).among(["planted"])
    sound = binaries.load(next(trial.binary for trial in best.finalists if not trial.is_torch))
    assert sound.symbol in sound.source_path.read_text()

    # The caller has every kernel, so none is built again, though no node has any.
    builds = compiler.builds
    for node in (*builders, timer):
        shutil.rmtree(node.cache / "binaries", ignore_errors=True)
    ran = tune(cluster, *SHAPES[:3])
    assert (ran.status, compiler.builds) == (0, builds), ran.err
    rows = [line.split() for line in ran.out.splitlines()]
    assert ran.out.startswith("Card X (cpu)\nproblem")
    assert ["gpu", "0", "0", "4", "1", "×", "Card", "X"] in rows
    assert ["a", "1", "0", "0"] in rows


def test_each_model_of_gpu_gets_results_from_one_set_of_builds(cluster, monkeypatch, empty_cache):
    monkeypatch.setenv("PLANTED_FLAWS", "none,slow")
    cluster.add("x", gpu="Card X", AUTOGEMM_CACHE_DIR=empty_cache)  # as a head, or a shared home, has
    cluster.add("y", gpu="Card Y", gpus=2)
    printed = tune(cluster, *SHAPES[:2], "--json").json
    assert [(each["gpu"], each["problem"]["m"], each["measured"]) for each in printed["results"]] == [
        (gpu, m, True) for gpu in ("Card Y", "Card X") for m in (33, 65)
    ]
    assert sum(node["built"] for node in printed["nodes"]) == 2
    assert by_name(printed)["y"]["gpus"] == ["Card Y", "Card Y"]

    printed = tune(cluster, SHAPES[0], "--tokens=1-4", "--json").json
    assert [table["gpu"] for table in printed["tables"]] == ["Card Y", "Card X"]

    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    results = autogemm.tune([Problem(7, 8, 8, dtype="fp32")] * 2, effort="quick", ray="auto")
    assert [(each.gpu, each.measured) for each in results] == [("Card Y", True)] * 2 + [("Card X", True)] * 2


def test_a_node_that_dies_while_building_costs_only_its_task(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("PLANTED_FLAWS", "none,slow,imprecise")
    stuck, sound = watched(tmp_path / "stuck"), watched(tmp_path / "sound")
    stuck.before_each("sleep 600")
    sound.before_each(f"until [ -e {tmp_path}/killed ]; do sleep 0.1; done")
    doomed = cluster.add("doomed", AUTOGEMM_NVCC=stuck.path)
    cluster.add("sound", gpu="Card X", AUTOGEMM_NVCC=sound.path)
    process = start(cluster, *SHAPES, "--json")
    wait_until(lambda: stuck.builds)
    doomed.kill()
    with connected(cluster.address):  # or the run could end before Ray has noticed
        wait_until(lambda: not all(node["Alive"] for node in ray.nodes()))
    (tmp_path / "killed").touch()
    printed = json.loads(children.output_of(process))
    assert [(each["measured"], each["candidates"]) for each in printed["results"]] == [(True, 3)] * 4
    assert by_name(printed)["doomed"]["left_out"] == "it has died"
    assert (by_name(printed)["sound"]["built"], sound.builds) == (3, 2)


def test_the_search_of_a_gpu_that_dies_goes_to_another(cluster, tmp_path):
    compiler = watched(tmp_path / "theirs")
    compiler.before_each(f"until [ -e {tmp_path}/killed ]; do sleep 0.1; done")
    cluster.add("sound", gpu="Card X", AUTOGEMM_NVCC=compiler.path)
    doomed = cluster.add("doomed", cores=0, gpu="Card X")
    process = start(cluster, *SHAPES, "--json")
    wait_until(lambda: list(cluster.folder.glob("autogemm-doomed-*.lock")))  # it has begun a search
    doomed.kill()
    (tmp_path / "killed").touch()
    out, err = process.communicate(timeout=300)
    assert "the node doomed has lost a GPU" in err
    assert [bool(each["best_generated"]["time_us"]) for each in json.loads(out)["results"]] == [True] * 4


@pytest.mark.parametrize(
    ("role", "words"), [("builder", "no node of the Ray cluster can build"), ("timer", "could not measure")]
)
def test_the_death_of_the_last_node_for_a_job_ends_the_run(cluster, tmp_path, role, words):
    compiler = watched(tmp_path / "theirs")
    compiler.before_each(f"until [ -e {tmp_path}/killed ]; do sleep 0.1; done")
    nodes = {
        "builder": cluster.add("builder", AUTOGEMM_NVCC=compiler.path),
        "timer": cluster.add("timer", cores=0, gpu="Card X"),
    }
    process = start(cluster, SHAPES[0])
    wait_until(lambda: compiler.builds)
    nodes[role].kill()
    (tmp_path / "killed").touch()
    _, err = process.communicate(timeout=300)
    assert (process.returncode, "Traceback" in err) == (1, False), err
    assert words in err.splitlines()[-1]
    assert f"the node {role} " in err


@pytest.mark.parametrize("models", [["Card X"], ["Card X", "Card Y"]])
def test_ctrl_c_stops_the_nodes_and_a_rerun_resumes(cluster, tmp_path, models):
    table = tmp_path / "problems.csv"
    table.write_text("m,n,k,epilogue,count\n33,40,16,,100\n33,40,16,relu,1\n")
    compiler = watched(tmp_path / "theirs")
    compiler.before_each("if grep -q '= op_maximum' kernels.cu; then sleep 600; fi")
    nodes = [cluster.add(gpu[-1], gpu=gpu, AUTOGEMM_NVCC=compiler.path) for gpu in models]

    def working():
        return [
            each for node in nodes for word in ("sleep 600", "tuning.worker") for each in node.running(word)
        ]

    process = start(cluster, table)
    wait_until(lambda: sum(result.is_finished for _, result in store.everything()) == len(models))
    wait_until(lambda: any(node.running("sleep 600") for node in nodes))
    busy = working()
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in err) == (130, False), err
    wait_until(lambda: not any(map(children.is_running, busy)))

    compiler.before_each("")
    printed = tune(cluster, table, "--json").json
    assert [each["measured"] for each in printed["results"]] == [True] * 2 * len(models)
    assert [sum(node[count] for node in printed["nodes"]) for count in ("built", "timed")] == [1, len(models)]


def test_a_spent_budget_cancels_the_builds_of_a_program_that_stays_connected(cluster, tmp_path):
    compiler = watched(tmp_path / "theirs")
    compiler.before_each("sleep 600")
    node = cluster.add("a", gpu="Card X", AUTOGEMM_NVCC=compiler.path)
    with connected(cluster.address):
        with pytest.raises(autogemm.AutogemmError, match="already connected to Ray; pass ray='auto'"):
            autogemm.tune("8x8x8", ray="local")
        while not compiler.builds:
            (result,) = autogemm.tune(Problem(8, 8, 8, dtype="fp32"), budget=4, ray="auto")
            assert not result.measured
        assert ray.is_initialized()
        wait_until(lambda: not node.running("sleep 600") and not node.running("tuning.worker"))
        wait_until(lambda: ray.available_resources().get("GPU") == 1)


def test_nodes_that_do_not_fit_are_named_and_left_out(cluster, tmp_path):
    copy = shutil.copytree(Path(autogemm.__file__).parent, tmp_path / "other/autogemm")
    (copy / "version.py").write_text('VERSION = "9.9"\n')
    old = shutil.copytree(copy, tmp_path / "old/autogemm")
    (old / "tuning/ray/__init__.py").write_text("")
    (old / "tuning/ray/compatibility.py").unlink()
    (torch := tmp_path / "torch/torch-1.0.dist-info").mkdir(parents=True)
    (torch / "METADATA").write_text("Name: torch\nVersion: 1.0\n")
    misfits = {
        "it has autogemm 9.9+": cluster.add("release", PYTHONPATH=copy.parent),
        "it cannot run this autogemm": cluster.add("old", PYTHONPATH=old.parent),
        "it has nvcc 12.9.1, and": cluster.add("nvcc", AUTOGEMM_NVCC=fake_nvcc(tmp_path, "12.9.1")),
        "it has cutlass 4.9.0+": cluster.add(
            "cutlass", gpu="Card Y", AUTOGEMM_CUTLASS_DIR=relabelled_copy(tmp_path / "cutlass", 9)
        ),
    }
    cluster.add("builder", gpu="Card Z", PYTHONPATH=f"{torch.parent}:{Path(autogemm.__file__).parents[1]}")
    cluster.add("driver", cores=0, gpu="Card W", **fake_driver(tmp_path, version=11080))
    cluster.add("timer", gpu="Card X", AUTOGEMM_NVCC=tmp_path / "absent")
    ran = tune(cluster, SHAPES[0], "--json")
    nodes = by_name(ran.json)
    for words, node in misfits.items():
        assert f"the node {node.name} is left out: {words}" in ran.err
        assert nodes[node.name]["left_out"].startswith(words)
        assert not node.kernels
    assert "the node builder times nothing: it has torch 1.0" in ran.err
    assert "the node driver times nothing: its driver, for CUDA 11.8, cannot run" in ran.err
    assert "the node timer builds nothing: it lacks nvcc" in ran.err
    assert [(each["gpu"], each["measured"]) for each in ran.json["results"]] == [("Card X", True)]
    assert (nodes["builder"]["built"], nodes["timer"]["timed"]) == (1, 1)


def test_a_node_whose_compiler_is_broken_hands_its_builds_on(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("PLANTED_FLAWS", "none,slow")
    broken, sound = watched(tmp_path / "broken"), watched(tmp_path / "sound")
    broken.before_each(f"touch {tmp_path}/tried; echo 'gcc: No such file or directory'; exit 1")
    sound.before_each(f"until [ -e {tmp_path}/tried ]; do sleep 0.1; done")
    cluster.add("broken", AUTOGEMM_NVCC=broken.path)
    cluster.add("sound", AUTOGEMM_NVCC=sound.path)
    ran = tune(cluster, SHAPES[0], "--json")
    assert "Nothing is measured: the Ray cluster has no NVIDIA GPU that can be used." in ran.err
    assert "the node broken is left out: nvcc cannot build" in ran.err
    assert [(each["measured"], each["candidates"], each["failures"]) for each in ran.json["results"]] == [
        (False, 2, {})
    ]
    assert by_name(ran.json)["sound"]["built"] == 2


def test_a_cluster_with_nothing_to_offer_says_so(cluster):
    assert tune(cluster, SHAPES[0]).refused(1, "no node of the Ray cluster can be used")
    node = cluster.add("a")
    ran = tune(cluster, SHAPES[0], "--require-gpu")
    assert (ran.status, ran.out, node.kernels) == (1, "", set())
    assert "the Ray cluster has no NVIDIA GPU that can be used, and --require-gpu" in ran.err


def test_a_gpu_that_another_job_holds_is_left_to_it(cluster, monkeypatch, caplog):
    from autogemm.tuning.ray import actors

    cluster.add("a", gpu="Card X")
    with machines_at(cluster.address) as first:
        monkeypatch.setattr(actors, "CLAIM_SECONDS", 1)
        with machines_at("auto") as second:
            assert (first.targets()[0].name, second.targets()[0].index) == ("Card X", None)
    assert "the node a has a GPU that is left out: another job has kept it" in caplog.text


def test_a_node_tells_the_bits_that_batch_invariance_compares(cluster):
    cluster.add("a", gpu="Card X")
    family, problem = families.registry()["planted"], Problem(8, 8, 8, dtype="fp32", batch_invariant=True)
    (candidate,) = family.candidates(problem, CPU)
    with machines_at(cluster.address) as where:
        (card,) = where.targets()
        with where.builder(card) as builder, where.evaluator(card, lambda: None) as judge:
            binary = builder.submit([family.source(candidate.kernel)])[0].result()
            theirs = judge.trial(problem, Trial(candidate, binary.key))
    with contextlib.closing(client.Worker(CPU)) as worker:
        assert theirs.bits and theirs.bits == worker.trial(problem, Trial(candidate, binary.key)).bits


def test_short_trials_share_a_round_trip_and_a_crash_among_them_costs_no_other(cluster, monkeypatch):
    monkeypatch.setenv("PLANTED_FLAWS", "none,faults,imprecise")
    cluster.add("a", gpu="Card X")
    family, problem = families.registry()["planted"], Problem(8, 8, 8, dtype="fp32")
    candidates = list(family.candidates(problem, CPU))
    with machines_at(cluster.address) as where:
        (card,) = where.targets()
        with where.builder(card) as builder, where.evaluator(card, lambda: None) as judge:
            built = [
                job.result() for job in builder.submit(family.source(each.kernel) for each in candidates)
            ]
            trials = [Trial(each, binary.key) for each, binary in zip(candidates, built, strict=True)]
            judged = list(judge.trials(problem, [*trials, trials[0]]))
            assert [each.failure and each.failure.cause for each in judged] == [None, "crash", "wrong", None]
            assert [each.candidate for each in judged] == [*candidates, candidates[0]]

            with mock.patch.object(judge, "_call", wraps=judge._call) as calls:
                assert all(each.time_us for each in list(judge.trials(problem, trials[:1] * 40)))
            assert calls.call_count < 40


def test_each_actor_has_its_own_gpu_where_ray_is_told_not_to_say_which(cluster):
    untold = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": 1, "CUDA_VISIBLE_DEVICES": "5,3"}
    cluster.add("x", gpu="Card X", gpus=2, **untold)
    with machines_at(cluster.address) as machines:
        assert {gpu.uuid for gpu in machines.cards(machines.targets()[0])} == {"x-5", "x-3"}
