"""check-upgrade on real Ray. Small kernels stand in for CUTLASS's, which take a minute each."""

import pytest
from command_line import run
from cutlass_copies import relabelled_copy

from autogemm import Problem, families
from autogemm.errors import ClusterError
from autogemm.families.cutlass import CutlassFamily
from autogemm.kernel import Source
from autogemm.tuning.ray import machines_at
from autogemm.upgrade import cases, gather
from autogemm.upgrade.evidence import Evidence


def test_each_version_is_built_with_its_own_headers_which_no_node_has(cluster, monkeypatch, tmp_path):
    def source(family, kernel):
        export = 'extern "C" __attribute__((visibility("default")))'
        text = f"{export} int {kernel.symbol}_shared_bytes() {{ return 1000 * CUTLASS_MINOR; }}\n"
        preamble = '#include "cutlass/version.h"\n'
        return Source(kernel.symbol, text, preamble=preamble, include_dirs=(family.installation.include,))

    monkeypatch.setattr(CutlassFamily, "source", source)
    for name, value in {"WORKHORSES": cases.WORKHORSES[:1], "OTHER_PROBLEMS": (), "MAIN_LOOPS": ()}.items():
        monkeypatch.setattr(cases, name, value)
    old, new, broken = (relabelled_copy(tmp_path / str(minor), minor) for minor in (3, 4, 5))
    with (broken / "include/cutlass/version.h").open("a") as header:
        header.write("#error planted\n")
    nodes = [cluster.add(name) for name in "ab"]
    snapshot = tmp_path / "new.json"

    ran = run("check-upgrade", old, new, "--ray", cluster.address, "--json", "--save-snapshot", snapshot)
    assert "Nothing will be run: the Ray cluster has no sm_90a GPU" in ran.err
    assert [finding["kind"] for finding in ran.json["findings"]] == ["shared_memory"]
    assert [build.shared_bytes for build in Evidence.read(snapshot).builds.values()] == [4000]
    assert sum(node["built"] for node in ran.json["nodes"]) == 2
    for node in nodes:
        assert all(str(tmp_path).encode() not in file.read_bytes() for file in node.cache.rglob("*.*"))

    # Headers that build nowhere are their version's fault, and no node's.
    ran = run("check-upgrade", old, broken, "--ray", cluster.address)
    assert (ran.status, "planted" in ran.out, "left out" in ran.out) == (1, True, False), ran
    assert ["a", "1", "0", "0"] in [line.split() for line in ran.out.splitlines()]


def test_cases_are_shared_among_the_cards_and_outlive_one(cluster, monkeypatch):
    nodes = {name: cluster.add(name, gpu="Card X") for name in ("doomed", "sound")}
    family, problems = families.registry()["planted"], [Problem(m, 8, 8, dtype="fp32") for m in range(1, 7)]
    with machines_at(cluster.address) as where:
        (device,) = where.targets()
        (candidate,) = family.offers(problems[0], device)
        with where.builder(device) as builder:
            binary = builder.submit([family.source(candidate.kernel)])[0].result()
        sides = [
            gather.Side(Evidence(name, "sm_90a"), family, {candidate.kernel: binary.key}) for name in "12"
        ]
        listed, run_one = [cases.Case(problem, candidate) for problem in problems], gather.run

        def run_after_a_death(*arguments):
            nodes["doomed"].kill()
            run_one(*arguments)

        monkeypatch.setattr(gather, "run", run_after_a_death)
        left = gather.run_all(sides, listed, where, where.cards(device), 0.01)
        assert [card.uuid.partition("-")[0] for card in left] == ["sound"]
        for side in sides:
            assert side.evidence.runs.keys() == {case.key for case in listed}
            assert all(each.time_us and each.torch_us for each in side.evidence.runs.values())

        nodes["sound"].kill()
        with pytest.raises(ClusterError, match="lost every Card X"):
            gather.run_all(sides, listed, where, left, 0.01)
