"""Helpers for tests that compile a function on the CPU."""

import json
import logging
import re

import torch
from torch._inductor import utils

from autogemm.inductor.backend import compile_graph

OURS = "extern_kernels.autogemm("
M, N, K, LARGE = 6, 12, 8, 64


def tensors(*shapes, requires_grad=False):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=requires_grad) for shape in shapes]


def run_and_get_code(function, *args):
    """With the code that each graph ends up with: not that of a race, nor of a wrong guess."""
    result, code = utils.run_and_get_code(function, *args)
    graphs = {name[0]: each for each in code if (name := re.search(r"# AOT ID: \['.*", each))}
    return result, list(graphs.values())


def calls_in(code):
    """The fields of each call of ours, with its repeats after it."""
    firsts = re.findall(r"gemm='(.*?)'(?:, repeats=(\d+))?", code)
    return [json.loads(text) for text, repeats in firsts for _ in range(1 + int(repeats or 0))]


def check(function, *args, **how):
    """Compiles, compares with eager torch, and gives the generated code."""
    result, code = run_and_get_code(torch.compile(function, **(how or {"backend": compile_graph})), *args)
    torch.testing.assert_close(result, function(*args), rtol=1e-4, atol=1e-4)
    return code[-1]


def check_gradients(function, *args):
    def step(function):
        result = function(*args)
        return result, torch.autograd.grad(
            result, args, torch.linspace(-1, 1, result.numel()).view_as(result)
        )

    result, code = run_and_get_code(step, torch.compile(function, backend=compile_graph))
    torch.testing.assert_close(result, step(function), rtol=1e-4, atol=1e-4)
    return code


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "autogemm" and r.levelno == logging.WARNING]


def four_gemms(a, b, c, x, y):
    return a @ b, torch.addmm(c, a + 0, b, alpha=2, beta=0.5), x @ y, torch.baddbmm(c, x, y)
