"""What stock torch compiles, we compile: whatever the operands, the version of torch or the machine."""

import errno
import fcntl
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from children import output_of, start
from compiling import LARGE, OURS, K, M, N, check, four_gemms, tensors, warnings
from torch._inductor import config, select_algorithm
from torch._inductor.choices import InductorChoices

import autogemm
from autogemm.errors import ToolchainError
from autogemm.inductor.hooks import autoload, support
from autogemm.inductor.select import choices, contest, race
from autogemm.tuning import api

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "fixed_times")


def test_a_cpu_model_compiles_as_stock_with_one_line(caplog):
    assert OURS not in check(four_gemms, *tensors((M, K), (K, N), (N,), (2, M, K), (2, K, N)))
    assert warnings(caplog) == ["torch.compile runs without autogemm: no kernel family serves tensors on cpu"]


def test_cpp_wrapper_and_an_old_torch_get_stock_options(monkeypatch, caplog):
    assert autogemm.options(cpp_wrapper=True) == {"cpp_wrapper": True}
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    assert autogemm.options("reduce-overhead") == {"triton.cudagraphs": True}
    first, second = warnings(caplog)
    assert "cpp_wrapper" in first and "2.10.0" in second


def test_a_later_torch_that_has_what_we_need_is_served(planted, monkeypatch, caplog):
    monkeypatch.setattr(support, "NEWEST", (2, 0))
    assert OURS in check(torch.mm, *tensors((M, K), (K, N)))
    assert warnings(caplog) == []


def test_a_later_torch_gets_stock_code_and_one_line_that_names_what_it_lacks(planted, monkeypatch, caplog):
    monkeypatch.setattr(support, "NEWEST", (2, 0))
    monkeypatch.delattr(select_algorithm, "add_preprocessing_fn")
    autoload.install()
    assert OURS not in check(torch.mm, *tensors((M, K), (K, N)))
    (line,) = warnings(caplog)
    assert line.endswith("this torch lacks torch._inductor.select_algorithm.add_preprocessing_fn")


def test_importing_inductor_beside_us_makes_no_selector_which_would_start_cuda():
    script = """
import autogemm
from torch._inductor import select_algorithm as selector
print(selector._ALGORITHM_SELECTOR_CACHE, end=" ")
print(selector.get_algorithm_selector_cache().preprocessing_fns[-1].__name__)
"""
    assert output_of(start(script)) == "None offer"


def test_the_probe_sees_a_name_that_we_import(monkeypatch, caplog):
    monkeypatch.setattr(support, "NEWEST", (2, 0))
    monkeypatch.delitem(sys.modules, choices.__name__)
    monkeypatch.delattr(select_algorithm, "TritonTemplateCaller")
    assert support.steps_aside() and "TritonTemplateCaller" in caplog.text


@pytest.mark.parametrize("error", [ToolchainError("no nvcc"), ZeroDivisionError("a bug")])
def test_a_failure_of_ours_leaves_stock_code(planted, tuner_in_a_thread, monkeypatch, caplog, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(api, "run_each", fail)
    assert OURS not in check(lambda a, b: (a @ b, a.T @ a), *tensors((M, K), (K, N)))
    (line,) = warnings(caplog)
    assert str(error) in line


def calls(code):
    """The generated `call`, but for its comments."""
    lines = code.partition("def call(")[2].partition("return (")[0].splitlines()
    return [line for line in lines if not line.strip().startswith("#")]


@pytest.mark.parametrize(("mode", "has_templates"), [(None, False), ("max-autotune-no-cudagraphs", True)])
def test_only_max_autotune_asks_for_inductors_templates(planted, monkeypatch, mode, has_templates):
    def noting(offered):
        listed.append(config.max_autotune_gemm_backends)
        return choices.choose(offered)

    listed = []
    monkeypatch.setattr("autogemm.inductor.hooks.stock.choose", noting)
    monkeypatch.setattr("autogemm.inductor.guessing.MOST_NODES", 0)
    options = autogemm.options(mode, max_autotune_gemm_backends="ATEN,TRITON")
    check(torch.mm, *tensors((M, K), (K, N)), options=options)
    assert ["TRITON" in each for each in listed] == [has_templates]


def check_is_stock(function, *args):
    ours = check(function, *args)
    torch._dynamo.reset()
    assert calls(ours) == calls(check(function, *args, backend="inductor")) != []


def odd_biases(x, w, offset, source):
    return (
        x @ w.T + offset,  # Inductor itself makes this an addmm
        torch.addmm(offset, x + 1, w.T),
        F.linear(x + 2, w, (source.flatten() * 2)[4 : 4 + N]),
        torch.addmm((source * 3).T, x + 3, w.T),
        torch.addmm(source[0, :1], x + 4, w.T),
        torch.baddbmm(offset, x[None], w.T[None]),
    )


@pytest.mark.parametrize(("mode", "rows"), [(None, M), (None, LARGE), ("max-autotune", M)])
def test_a_bias_may_be_0_d_or_a_view_of_a_computed_tensor(planted, mode, rows):
    options = autogemm.options(mode, max_autotune_gemm_backends="ATEN,TRITON")
    check(odd_biases, *tensors((rows, K), (N, K), (), (N, rows)), options=options)


def two_layers(x, w, b, v):
    return torch.addmm(b * 2, x.softmax(0), w).softmax(0) @ v


def two_layer_operands():
    return tensors((M, K), (K, N), (N,), (N, K))


@pytest.mark.parametrize("mode", [None, "max-autotune"])
def test_a_gemm_whose_max_autotune_lowering_fails_goes_the_stock_way(planted, monkeypatch, caplog, mode):
    def offer_or_fail(self, inputs, templates, name, **more):
        assert name != "addmm" or not support.is_autotuning(), "no template fits"
        return offer(self, inputs, templates, name, **more)

    offer = InductorChoices.get_template_configs
    monkeypatch.setattr(InductorChoices, "get_template_configs", offer_or_fail)
    options = autogemm.options(mode, max_autotune_gemm_backends="ATEN", epilogue_fusion=False)
    code = check(two_layers, *two_layer_operands(), options=options)
    assert code.count(OURS) == code.count("extern_kernels.addmm(") == 1
    (line,) = warnings(caplog)
    assert "no template fits" in line


def test_what_we_do_not_take_never_meets_max_autotune(planted, monkeypatch, caplog):
    def function(x, w, b, image, filters):
        return torch.addmm(b.double(), x.double(), w.double()), F.conv2d(image, filters)

    settings, selector = [], select_algorithm.get_algorithm_selector_cache()
    watch = [lambda offered: settings.append(support.is_autotuning()) or offered]
    monkeypatch.setattr(selector, "preprocessing_fns", watch + selector.preprocessing_fns)
    check_is_stock(function, *tensors((M, K), (K, N), (N,), (2, 4, 5, 5), (4, 4, 1, 1)))
    assert settings and not any(settings)
    assert warnings(caplog) == []


def test_a_gemm_that_is_not_tuned_goes_the_stock_way(planted, monkeypatch, caplog):
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    check_is_stock(two_layers, *two_layer_operands())
    assert warnings(caplog) == []


def fused_layers(x, w, b, v):
    return (torch.addmm(b, x, w).relu() @ v).sigmoid()


@pytest.mark.parametrize(
    ("owner", "name", "number", "cause"),
    [(os, "fsync", errno.ENOSPC, "No space left"), (fcntl, "flock", errno.ENOLCK, "has no locks")],
)
def test_a_race_that_cannot_be_stored_is_one_warning_and_stock_code(
    planted, monkeypatch, caplog, owner, name, number, cause
):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    def race_in_trouble(*args):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fail)
            return run(*args[:-1], lambda field: {})

    run = race.race
    monkeypatch.setattr(race, "race", race_in_trouble)
    monkeypatch.setattr(race, "measure", lambda *_: {contest.FUSED: 1.0, contest.UNFUSED: 9.0})
    monkeypatch.setattr(choices, "_can_time", lambda *_: True)
    monkeypatch.setattr(choices, "_leaves_room", lambda *_: True)
    check_is_stock(fused_layers, *two_layer_operands())
    (line,) = warnings(caplog)
    assert cause in line


def test_no_home_is_one_warning_and_stock_code(planted, monkeypatch, caplog):
    def fail():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("AUTOGEMM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", fail)
    check_is_stock(fused_layers, *two_layer_operands())
    (line,) = warnings(caplog)
    assert "home" in line
