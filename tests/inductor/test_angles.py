"""RoPE's cosines and sines are computed once, and not for each head."""

import re

import pytest
import tiny_models
import torch
from closeness import error
from compiling import K, check, run_and_get_code, tensors
from torch.utils.checkpoint import checkpoint

from autogemm.inductor.backend import compile_graph
from autogemm.inductor.graph import angles

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "fixed_times", "planted")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(angles, "_LEAST_READS", 512)
    monkeypatch.setattr(angles, "_MOST_ELEMENTS", 1024)
    monkeypatch.setenv("AUTOGEMM_BUDGET", "0")


def cosines_in(code):
    return len(re.findall(r"std::cos|\.cos\(\)", code))


def rotated_twice(x, weight, positions):
    for _ in range(2):
        x = (x * positions.cos().unsqueeze(0) + 1) @ weight
    return x


@pytest.mark.parametrize(
    ("heads", "length", "dynamic", "cosines"),
    [(8, 16, False, 1), (8, 16, True, 1), (7, 16, False, 2), (8, 7, False, 2), (8, 129, False, 2)],
)
def test_a_table_is_stored_if_it_is_small_and_often_read(heads, length, dynamic, cosines):
    given = tensors((heads, length, K), (K, K), (length, K))
    assert cosines_in(check(rotated_twice, *given, backend=compile_graph, dynamic=dynamic)) == cosines


def test_a_table_lies_along_the_heads_that_read_it():
    def rotated(x, weight, positions):
        return (x * positions.cos() + 1) @ weight

    x, weight, positions = tensors((8, 24, K), (K, K), (K, 24))
    code = check(rotated, x, weight, positions.mT, backend=compile_graph)
    assert re.findall(rf"empty_strided_cpu\(\(24, {K}\), (.*?\))", code) == [f"({K}, 1)"]


def test_a_table_in_16_bits_is_left_since_storing_would_round_it():
    x, weight, positions = tensors((8, 16, K), (K, K), (16, K))
    compiled = torch.compile(rotated_twice, backend=compile_graph)
    assert cosines_in(run_and_get_code(compiled, x, weight, positions.bfloat16())[1][-1]) == 2


def test_a_training_step_has_one_table_in_each_pass():
    model, ids = tiny_models.build("qwen3", torch.bfloat16).train(), tiny_models.tokens(rows=8, length=8)

    def step(backend):
        loss = torch.compile(lambda: model(ids, labels=ids, use_cache=False).loss, backend=backend)()
        return loss, *torch.autograd.grad(loss, [*model.parameters()])

    (ours, code), (stock, stocks) = (run_and_get_code(step, each) for each in (compile_graph, "inductor"))
    assert [*map(cosines_in, code)] == [1, 1] and min(map(cosines_in, stocks)) > 1
    assert all(error(x, y) < 0.02 for x, y in zip(ours, stock, strict=True))


def test_a_checkpoint_keeps_inductors_own_choices(monkeypatch):
    found, find = [], angles.find
    monkeypatch.setattr(angles, "find", lambda *args: found.append(find(*args)) or found[-1])
    run = torch.compile(lambda *x: checkpoint(rotated_twice, *x, use_reentrant=False), backend=compile_graph)
    x, weight, positions = tensors((8, 16, K), (K, K), (16, K))
    run(x.requires_grad_(), weight.requires_grad_(), positions).sum().backward()
    assert found == [[], []]
