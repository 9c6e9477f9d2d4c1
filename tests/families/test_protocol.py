"""What a family of another package can count on."""

import ctypes
from dataclasses import replace

import pytest
import torch
from scripted import ScriptedMachines

import autogemm
from autogemm import Problem, families
from autogemm.cache import binaries, store
from autogemm.cli import env
from autogemm.compiler.builder import Builder
from autogemm.device import CPU, Device
from autogemm.errors import LoadError
from autogemm.families import Launcher, LibraryFamily
from autogemm.kernel import Candidate, Kernel, Knobs
from autogemm.problem.span import Span
from autogemm.runtime import launchers
from autogemm.tuning import samples
from autogemm.tuning.search import Evaluator
from autogemm.tuning.session import Session

PROBLEM = Problem(6, 12, 8, dtype="fp32")


class Library(LibraryFamily):
    """Multiplies dense fp32 matrices in Python, and notes the knob of each launch."""

    device_kind = "cpu"
    supports = (frozenset({"fp32"}),)

    def __init__(self, name):
        self.name, self.version, self.launched = name, "1", []

    def candidates(self, problem: Problem, device: Device):
        return [Candidate(Kernel(self.name, "gemm", {}), Knobs.of(algorithm=n)) for n in (1, 2)]

    def toolchain(self):
        return {self.name: self.version}

    def launcher(self, candidate, problem, matrices):
        def run(_stream, _workspace, addresses, _scalars):
            a, b, out = map(tensor_at, addresses, matrices.values())
            torch.matmul(a, b, out=out)
            self.launched.append(dict(candidate.knobs.own))

        return Launcher(run)


def tensor_at(address, matrix):
    memory = (ctypes.c_float * (matrix.shape[1] * matrix.shape[2])).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float32).as_strided(matrix.shape, matrix.strides)


class Scripted(Evaluator):
    """Runs nothing. The higher a library's algorithm, the faster it is, and torch is the slowest."""

    def __init__(self):
        self.tried = []

    def trial(self, _problem, trial):
        self.tried.append(trial.family)
        return self._timed(trial)

    def race(self, _problem, trials, seconds=0):
        return [self._timed(trial) for trial in trials]

    def _timed(self, trial):
        return replace(trial, time_us=10.0 - dict(trial.candidate.knobs.own).get("algorithm", 0), noise=0.0)


@pytest.fixture
def libraries(monkeypatch, empty_cache, launches):
    installed = {name: Library(name) for name in ("one", "other")}
    for name, family in installed.items():
        monkeypatch.setitem(families.registry(), name, family)
    return installed


def tune(libraries):
    """The result, and the families whose kernels were tried for it."""
    evaluator = Scripted()
    session = Session([CPU], libraries, "quick", None, lambda _: None, ScriptedMachines(evaluator))
    (result,) = session.tune([Span.exactly(PROBLEM)])
    return result, set(evaluator.tried) - {"aten"}


def test_a_librarys_kernel_is_tuned_stored_and_launched_with_its_own_knob(libraries):
    result, _ = tune(libraries)
    assert result.kernel == "gemm algorithm=2" and store.load(CPU.model, PROBLEM) == result
    x, weight = torch.randn(6, 8), torch.randn(12, 8)
    torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T)
    assert libraries[result.family].launched == [{"algorithm": 2}]


def test_a_new_version_of_one_library_leaves_the_others_trials(libraries):
    assert tune(libraries)[1] == {"one", "other"}
    assert tune(libraries)[1] == set()
    libraries["other"].version = "2"
    result, tried = tune(libraries)
    assert tried == {"other"} and {"one", "other"} <= {trial.family for trial in result.trials}


def test_kernels_that_name_another_family_are_refused(libraries):
    libraries["one"].name = "wun"
    with pytest.raises(autogemm.AutogemmError, match="family one must name it, and not 'wun'"):
        tune(libraries)


def test_a_family_whose_features_are_one_flat_set_is_left_out_and_env_says_so(planted, monkeypatch, caplog):
    monkeypatch.setattr("quick_planted.QuickPlantedFamily.supports", frozenset({"fp32"}))
    assert "planted" not in families.registry() and "must be a tuple of sets" in caplog.text
    with pytest.raises(autogemm.AutogemmError, match="planted cannot be loaded"):
        env._families()


def test_a_family_is_asked_only_for_what_it_supports():
    library = Library("one")
    assert len(library.offers(PROBLEM, CPU)) == 2
    assert library.offers(PROBLEM.replace(epilogue="bias"), CPU) == []


def test_a_family_that_says_nothing_is_spared_what_is_newer_than_0_1_0():
    library, grouped = Library("one"), Problem(6, 16, 8, op="grouped_mm", batch=2)
    library.supports = LibraryFamily.supports
    assert library.offers(grouped, CPU) and not library.offers(grouped.replace(epilogue="bias"), CPU)


def test_a_library_of_a_later_c_interface_is_never_called(planted):
    family = families.registry()["planted"]
    with Builder(CPU) as builder:
        binary = builder.submit([family.source(family.offers(PROBLEM, CPU)[0].kernel)])[0].result()
    later = replace(binaries.load(binary.key), abi=binary.abi + 1)
    with pytest.raises(LoadError, match="upgrade autogemm"):
        launchers.bind_binary(
            later, PROBLEM, Knobs(), samples.sample(PROBLEM, torch.device("cpu")).placement()
        )
