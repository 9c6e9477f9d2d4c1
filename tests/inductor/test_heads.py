"""The backend finds a head with its loss, races it, and fuses it only if it wins."""

import pytest
import torch
import torch.nn.functional as F
from compiling import warnings
from heads import operands, step
from tiny_models import build, tokens

from autogemm.cache.races import FUSED, UNFUSED
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.graph import heads
from autogemm.ops.head import chunks
from autogemm.ops.head.loss import Loss
from autogemm.runtime import host, journal
from autogemm.tuning import awaited, cost
from autogemm.tuning.timer import Timer

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "rows_at_once", lambda _: 8)


def fusing(found):
    """A backend that fuses every head, with no race."""

    def backend(module, _):
        for head in list(heads.find(module.graph)):
            found.append(head)
            head.unfused().graph.lint()
            head.fuse()
        module.graph.lint()
        module.recompile()
        return module

    return backend


def plain(x, weight, target, bias):
    return F.cross_entropy(F.linear(x, weight), target) + bias.sum()


def shifted(x, weight, target, bias):
    logits = F.linear(x.view(4, -1, 16), weight, bias).to(torch.float32)[..., :-1, :].contiguous()
    loss = torch.nn.CrossEntropyLoss(ignore_index=-100, reduction="sum", label_smoothing=0.1)
    return loss(logits.view(-1, logits.size(-1)), target.view(4, -1)[..., 1:].reshape(-1))


def torchs(x, weight, target, bias):
    if not hasattr(F, "linear_cross_entropy"):
        return F.cross_entropy(F.linear(x, weight, bias), target)
    return F.linear_cross_entropy(x, weight, target, linear_bias=bias)


def mixed(x, weight, target, bias):
    with torch.autocast("cpu"):
        return F.cross_entropy(F.linear(x, weight, bias), target)


def narrow(x, weight, target, bias):
    return F.cross_entropy(F.linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16()), target)


@pytest.mark.parametrize("function", [plain, shifted, torchs, mixed, narrow])
def test_a_head_is_found_and_keeps_its_values(function):
    found, within = [], 2e-2 if function in (mixed, narrow) else 1e-5
    compiled = torch.compile(function, backend=fusing(found), fullgraph=True)
    for rows in (40, 24):  # the second graph is dynamic
        tensors = operands(rows)
        torch.testing.assert_close(
            step(compiled, *tensors), step(function, *tensors), rtol=within, atol=within
        )
    assert len(found) == 2


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_transformers_head_is_found_unless_its_logits_are_returned(kind):
    model, ids, found = build(kind, num_hidden_layers=0), tokens(), []

    def loss(_):
        return model(ids, labels=ids, use_cache=False, num_items_in_batch=torch.tensor(9)).loss

    torch.compile(model, backend=fusing(found))(ids, labels=ids, use_cache=False)
    assert not found
    weight = model.lm_head.weight
    torch.testing.assert_close(step(torch.compile(loss, backend=fusing(found)), weight), step(loss, weight))
    assert [head.loss.softcap for head in found] == [30 if kind == "gemma2" else None]


def overwritten(x, weight, target):
    logits = F.linear(x := x + 1, weight)
    x.zero_()
    return F.cross_entropy(logits, target)


def without_grad(x, weight, target):
    with torch.no_grad():
        logits = F.linear(x, weight)
    return F.cross_entropy(logits, target)


def after(change, **options):
    return lambda x, weight, target: F.cross_entropy(change(F.linear(x, weight)), target, **options)


@pytest.mark.parametrize(
    "function",
    [
        overwritten,
        without_grad,
        lambda x, weight, target: F.cross_entropy(z := F.linear(x, weight), target) + z.logsumexp(1).mean(),
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight), x[:, :1].expand(-1, 40).softmax(1)),
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target, weight[:, 0].detach()),
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight) * x[0, 0], target),
        after(lambda z: z, reduction="none"),
        after(lambda z: z, reduce=False),
        after(lambda z: z / 2),
        after(lambda z: z + 1),
        after(lambda z: z * z),
        after(lambda z: z.mT),
        after(lambda z: z.mul_(2)),
        after(lambda z: z.to(torch.float16)),
        after(lambda z: z.view(20, 80).view(40, 40)),
        after(lambda z: z[:, list(range(39, -1, -1))]),
    ],
)
@pytest.mark.filterwarnings("ignore:size_average")
def test_what_only_looks_like_one_is_left(function):
    found, tensors = [], operands(classes=40)[:3]
    assert torch.equal(
        torch.compile(function, backend=fusing(found), fullgraph=True)(*tensors), function(*tensors)
    )
    assert not found


@pytest.fixture
def runs(monkeypatch):
    """A list that gains an entry each time that a graph runs the fused head."""
    seen, of_rows = [], chunks.Loss.of_rows
    monkeypatch.setattr(chunks.Loss, "of_rows", lambda *a, **k: (seen.append(1), of_rows(*a, **k))[1])
    return seen


@pytest.mark.parametrize("winner", [FUSED, UNFUSED])
def test_it_is_fused_only_if_it_wins(winner, planted, fixed_times, fastest, runs, monkeypatch, caplog):
    def is_fused(compiled, rows):
        tensors = operands(rows, 12)
        step(compiled, *tensors)
        runs.clear()
        torch.testing.assert_close(step(compiled, *tensors), step(plain, *tensors))
        return bool(runs)

    races, compiled = fastest(winner), torch.compile(plain, backend=compile_graph)
    assert is_fused(compiled, 16) == (winner == FUSED)
    assert [list(times) for times in races if FUSED in times] == [[FUSED, UNFUSED]]
    races.clear()
    if winner == FUSED:
        assert is_fused(compiled, 24)  # a dynamic graph takes the verdict
        torch.compiler.reset()
        monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
        assert is_fused(compiled, 16)
    assert not races and not warnings(caplog)


def test_a_loss_kernel_that_is_wrong_is_never_fused(planted, fixed_times, fastest, runs, monkeypatch, caplog):
    fastest(FUSED)
    monkeypatch.setattr(Loss, "_gradient", lambda _, logits, *__: logits.softmax(1))
    tensors = operands(16, 12)
    compiled = torch.compile(plain, backend=compile_graph)
    step(compiled, *tensors)
    runs.clear()
    torch.testing.assert_close(step(compiled, *tensors), step(plain, *tensors))
    assert not runs and "cannot fuse a head with its loss" in caplog.text


def test_a_race_never_waits_for_the_tuner_while_it_has_the_gpu(planted, fixed_times, monkeypatch):
    """The tuner would wait for the GPU. The rival's large GEMMs are untuned, and the timer captures them."""
    sample, waits = Timer._sample, []

    def capturing(*args):
        with monkeypatch.context() as patch:
            patch.setattr(host, "is_capturing", lambda _: True)
            patch.setattr(awaited, "_tune", lambda jobs, *_: waits.append(jobs))
            return sample(*args)

    monkeypatch.setattr(cost, "_FEW_ROWS", 4)
    monkeypatch.setattr(Timer, "_sample", capturing)
    step(torch.compile(plain, backend=compile_graph), *operands(16, 12))
    assert journal.totals.pending and not waits
