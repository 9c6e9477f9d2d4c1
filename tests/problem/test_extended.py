"""Epilogues with sums, heads, or more or unlike outputs, as a problem and as a call."""

import csv
import ctypes
import struct
import subprocess

import pytest
import torch
from extended_epilogues import EXTENDED

from autogemm import Problem, templates
from autogemm.errors import InputError
from autogemm.kernel import Knobs
from autogemm.runtime import abi
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import samples
from autogemm.tuning.verify import Verifier
from autogemm.workloads import read

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", EXTENDED)
def test_it_reads_back_and_its_tensors_pose_it(kind):
    problem = Problem(3, 128, 8, **EXTENDED[kind])
    assert problem.expression.is_extended
    assert Problem.from_json(problem.to_json()) == problem == samples.sample(problem, CPU).problem()


def test_a_table_of_workloads_holds_them(tmp_path):
    problems = [Problem(3, 128, 8, **keywords) for keywords in EXTENDED.values()]
    columns = "m", "n", "k", "op", "dtype", "layout", "epilogue", "batch", "top", "low_rank"
    with (path := tmp_path / "table.csv").open("w") as file:
        csv.writer(file).writerows([columns, *([getattr(x, name) for name in columns] for x in problems)])
    assert list(read(path).counts) == problems


def test_fp32_around_an_output_that_is_already_fp32_says_nothing():
    plain = Problem(1, 1, 1, out_dtype="fp32", epilogue="relu(acc), acc")
    assert plain.replace(epilogue="relu(acc), fp32(acc)") == plain


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"epilogue": "row_sum(acc)"}, "not the first"),
        ({"epilogue": "acc, 2 * col_sum(acc)"}, "whole output"),
        ({"epilogue": "acc, fp32(row_sum(acc))"}, "whole output"),
        ({"epilogue": "acc, acc, acc, acc, acc"}, "1 to 4 outputs"),
        ({"epilogue": "swap_halves(acc)"}, "width of a head"),
        ({"epilogue": "head_mean(acc, 16.0)"}, "width of a head"),
        ({"epilogue": "swap_halves(acc, 24)"}, "one width"),
        ({"epilogue": "swap_halves(acc, 32) * head0[16]"}, "one width"),
        ({"epilogue": "acc * head0[0]"}, "one width"),
        ({"epilogue": "acc * head0"}, r"head0\[128\]"),
        ({"epilogue": "acc * row0[16]"}, "cannot hold"),
        ({"epilogue": "swap_halves(acc, 128)"}, "must divide n"),
        ({"epilogue": "swap_halves(acc, 32)", "parts": (48, 16)}, "each part"),
        ({"epilogue": "acc, row_sum(acc)", "parts": (32, 32)}, "no parts"),
        ({"epilogue": "acc, col_sum(acc)", "batch": 2}, "no batch"),
        ({"epilogue": "acc, col_sum(acc)", "op": "grouped_mm"}, "no groups"),
        ({"epilogue": "swap_pairs(acc)", "layout": "rcc"}, "row-major"),
    ],
    ids=str,
)
def test_what_means_nothing_is_refused_with_its_cause(keywords, cause):
    with pytest.raises(InputError, match=cause):
        Problem(8, 64, 8, **keywords)


@pytest.mark.parametrize("kind", ["both-sums", "rope-normed", "gated-keeping-both"])
def test_a_call_that_brings_no_outputs_gets_each_in_its_own_shape(kind, interpreted):
    problem = Problem(6, 128, 8, **EXTENDED[kind])
    operands = samples.sample(problem, CPU)
    tensors = [x.unflatten(0, (2, 3)) if x.dim() == 2 and len(x) == 6 else x for x in operands.arguments]
    for run in (Gemm.run, Gemm.run_on_torch):
        outs = run(Gemm(problem.signature, None), tensors, operands.scalars, ())
        shapes = {"": (2, 3, 128), "fp32": (2, 3, 128), "row_sum": (2, 3, 1), "col_sum": (128,)}
        assert [x.shape for x in outs] == [shapes[form] for form in problem.expression.forms]
        laid = [x.view(like.shape) for x, like in zip(outs, operands.having("out"), strict=True)]
        assert Verifier(problem, operands).torch_fault(laid) is None
    assert interpreted == [problem]


def test_further_outputs_come_after_all_that_earlier_releases_laid_out(tmp_path):
    (tmp_path / "offsets.c").write_text("""
        #include <stddef.h>
        #include "autogemm.h"
        size_t offsets[] = {offsetof(autogemm_plan, more_out), offsetof(autogemm_call, more_out)};
    """)
    command = ["gcc", "-shared", f"-I{templates.INCLUDE}", "offsets.c", "-ooffsets.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    in_plan, in_call = (ctypes.c_size_t * 2).in_dll(ctypes.CDLL(str(tmp_path / "offsets.so")), "offsets")
    assert (in_plan, in_call) == (400, 144)  # the sizes that these had in 0.2.0
    problem = Problem(3, 5, 8, epilogue="s0 * acc, acc, row_sum(acc), fp32(acc)", alignment=(2, 2, 2))
    plan = abi.make_plan(problem, Knobs(), samples.sample(problem, CPU).placement())
    assert struct.unpack_from("6q", plan, in_plan) == (0, 1, 1, 0, 5, 1)
    call = abi.call_packer(problem.signature)(0, 0, 1, 2, 3, 4, 5, 6, 0.5)
    assert struct.unpack_from("2qf12x2q", call, in_call - 32) == (3, 4, 0.5, 5, 6)
