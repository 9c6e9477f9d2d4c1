"""Finding and applying fusions is linear in the graph, and so is the handling of shared expressions.

Work is counted in lines of our own code that run, and never in seconds.
"""

import copy
import functools
import sys
from pathlib import Path

import pytest
import torch
from fusing import apply, aten, epilogues, find, fused, randn, trace
from torch.fx import Graph, GraphModule

import autogemm
from autogemm.epilogue import ACC, UP, Const, Epilogue, call, lower
from autogemm.inductor.graph.activations import recognise

PACKAGE = str(Path(autogemm.__file__).parent)


def lines_run(function, most=5_000_000):
    count = 0

    def on_line(frame, event, _):
        nonlocal count
        count += 1
        assert count <= most
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def unrolled(*stages):
    """For each (step, count), that many copies of `h = step(h, x, w)`: far quicker than tracing them all."""
    graph, args = Graph(), [randn(8, 8) + shift for shift in range(3)]
    steps = [(trace(step, *args).graph, count) for step, count in stages]
    state = [graph.node_copy(node) for node in steps[0][0].find_nodes(op="placeholder")]
    for step, count in steps:
        for _ in range(count):
            state[0] = graph.graph_copy(
                step, dict(zip(step.find_nodes(op="placeholder"), state, strict=True))
            )
    graph.output(state[0])
    return GraphModule({}, graph)


def hoisted(count):
    """An RNN whose inputs are all projected first, and whose states are all kept."""

    def function(h, xs, w):
        states = []
        for projected in [x @ w for x in xs]:
            states.append(h := torch.tanh(projected + h @ w))
        return torch.stack(states)

    return trace(function, randn(8, 8), [randn(8, 8) for _ in range(count)], randn(8, 8))


def shared_gate(count):
    def function(h, x, w):
        gate = x.sigmoid()
        for _ in range(count):
            h = h @ w * gate
        return h

    return trace(function, *(randn(8, 8) for _ in range(3)))


def euler(h, x, w):
    return h + 0.1 * torch.tanh(h)


GRAPHS = {
    "rnn": lambda count: unrolled((lambda h, x, w: torch.tanh(h @ w + x), count)),
    "gated": lambda count: unrolled((lambda h, x, w: (h @ w).relu() * (h @ x), count)),
    "hoisted": hoisted,
    "shared gate": shared_gate,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_four_times_the_steps_take_four_times_the_work(name):
    def work(count):
        module, fusions = GRAPHS[name](count), []
        finding = lines_run(lambda: fusions.extend(find(module)))
        assert len(fusions) == count
        return finding, lines_run(lambda: apply(module, fusions))

    work(2)  # fills the caches
    for few, many in zip(work(15), work(60), strict=True):
        assert many <= 4.15 * few


@pytest.mark.parametrize("count", [30, 2000])
def test_a_recurrence_before_a_chain_is_read_and_not_done_again(count):
    module, fusions = unrolled((euler, count), (lambda h, x, w: x @ w * h - h, 1)), []
    lines_run(lambda: fusions.extend(find(module)), most=150_000 + 500 * count)
    assert [fusion.call.problem.epilogue for fusion in fusions] == ["acc * full0 - full0"]


@pytest.mark.parametrize(
    "step", [euler, lambda h, x, w: torch.tanh(h * 1.1), lambda h, x, w: torch.sub(x, h, alpha=2)]
)
def test_a_long_chain_is_followed_only_so_far(step):
    module = unrolled((lambda h, x, w: h @ w, 1), (step, 1500))
    lines_run(lambda: find(module), most=4_000_000)


def test_more_views_in_a_row_than_python_could_recurse_through():
    def reshapes(h, x, w):
        return aten.reshape(aten.reshape(h, (4, 16)), (8, 8))

    depth = sys.getrecursionlimit()
    gemm = (lambda h, x, w: (h @ w).relu(), 1)
    module = unrolled(gemm, (reshapes, depth), gemm, (reshapes, depth))
    assert [fusion.call.problem.epilogue for fusion in find(module)] == ["relu(acc)"] * 2


def test_a_value_with_very_many_users_is_still_fused():
    def function(x, w):
        y = (x @ w).relu()
        return y, [y + shift for shift in range(100)]

    assert epilogues(function, randn(8, 8), randn(8, 16)) == ["relu(acc)"]


def test_an_operand_that_comes_from_the_product_by_a_long_way_ends_the_chain():
    def function(x, w):
        y = far = (x @ w).relu()
        for _ in range(1100):
            far = far.flip(0)
        return y, y * far, far

    assert epilogues(function, randn(8, 8), randn(8, 16)) == ["relu(acc)"]


def test_of_two_fusions_that_wait_for_each_other_one_is_kept():
    def function(x, y, w, v):
        first, second = x @ w, y @ v
        return first * second.matrix_exp(), second * first.matrix_exp()

    args = [randn(8, 8) / scale for scale in range(2, 6)]
    module, fusions = fused(function, *args)
    assert [fusion.call.problem.epilogue for fusion in fusions] == ["acc * full0, acc"]
    torch.testing.assert_close(module(*args), function(*args))


def doubled(count, x=ACC):
    """As a tree, it has 2^count leaves."""
    return functools.reduce(lambda y, _: y + call("tanh", y), range(count), x)


def test_a_shared_part_of_an_expression_is_handled_once():
    count = 2 * sys.getrecursionlimit()

    def handle():
        expression = doubled(count)
        assert expression == doubled(count) != doubled(count, UP)
        assert len(Epilogue((expression,)).nodes) == 2 * count + 1
        assert expression.rewrite(lambda node: UP if node == ACC else node) == doubled(count, UP)
        assert len(lower(Epilogue((expression,))).statements) == 2 * count

    lines_run(handle, most=1000 * count)


def test_activations_are_found_among_shared_parts():
    def stacked(activation):
        return functools.reduce(lambda y, _: activation(y), range(30), ACC)

    spelled, named = stacked(lambda y: y * call("sigmoid", y)), stacked(lambda y: call("silu", y))
    found = []
    lines_run(lambda: found.append(recognise(spelled) == named))
    assert found == [True]


def test_a_copy_of_an_expression_keeps_the_sign_of_each_zero():
    expression = ACC / Const(0.0) + ACC / Const(-0.0)
    for each in (expression.rewrite(lambda node: node), copy.deepcopy(expression)):
        assert (each, str(each)) == (expression, "acc / 0.0 + acc / -0.0")
    assert expression.args[0] != expression.args[1]
