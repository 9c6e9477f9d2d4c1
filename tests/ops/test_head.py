"""`linear_cross_entropy`, in chunks of a few rows. Triton's interpreter runs the GPU's kernel."""

import math
import re
import subprocess
import weakref

import pytest
import torch
import triton
import triton_interpreter
from closeness import error
from heads import assert_as_close_as_stock, operands, step, stock
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

import autogemm
from autogemm import linear_cross_entropy
from autogemm.ops import head
from autogemm.ops.head import chunks, kernel, loss

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture
def small_chunks(monkeypatch):
    """The usual operands make three chunks and three slabs, of which the last are short."""
    monkeypatch.setattr(chunks, "ROWS", 16)
    monkeypatch.setattr(chunks, "SLAB", 32)


@pytest.fixture(params=["chunks", "one chunk"])
def either_route(request, monkeypatch):
    if request.param == "chunks":
        request.getfixturevalue("small_chunks")
    else:
        monkeypatch.setattr(head, "is_ours", lambda _: True)  # as on a GPU


@pytest.fixture
def gpu_kernel(monkeypatch, caplog):
    interpreted, grids = InterpretedFunction(kernel.cross_entropy.fn), []

    class Launcher:
        def __getitem__(self, grid):
            grids.append(grid)
            return lambda *arguments, num_warps: triton_interpreter._run(interpreted[grid], *arguments)

    monkeypatch.setattr(kernel, "cross_entropy", Launcher())
    monkeypatch.setattr(kernel, "BLOCK", 64)
    monkeypatch.setattr(loss, "_has_kernel", lambda _: True)
    yield
    assert grids and not caplog.get_records("call")


class Inside(TorchDispatchMode):
    """Shows the operations of the loop to the modes below it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return (chunks.run if function is torch.ops.autogemm.head.default else function)(
            *args, **kwargs or {}
        )


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 2.0}])
def test_it_is_as_close_to_float64_as_stock_is(options, reduction, dtype, either_route):
    assert_as_close_as_stock(*operands(classes=523, dtype=dtype), reduction=reduction, **options)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {}),
        (FP16, {"reduction": "none", "label_smoothing": 0.2}),
        (FP32, {"softcap": 1.5, "label_smoothing": 1.0}),
        (FP32, {"softcap": 1e4, "reduction": "sum"}),
    ],
)
def test_the_kernel_is_as_close(dtype, options, either_route, gpu_kernel):
    assert_as_close_as_stock(*operands(18, 141, dtype=dtype), within=1.25, **options)


def test_the_kernel_takes_masked_classes_and_keeps_a_nan(either_route, gpu_kernel):
    x, weight, target, bias = operands(18, 141)
    with torch.no_grad():
        bias[:70] = -math.inf  # more than a block
    target = target.clamp(min=70).where(target >= 0, 3)
    assert_as_close_as_stock(x, weight, target, bias, ignore_index=3)
    x = x.detach().index_fill(0, torch.tensor(4), math.nan)
    losses = linear_cross_entropy(x, weight, target, bias, ignore_index=3, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[4]]


@pytest.mark.parametrize(
    ("dtype", "classes", "smoothing", "softcap"), [("bf16", 50257, 0.0, None), ("fp16", 256000, 0.1, 30.0)]
)
def test_the_kernel_compiles_for_hopper_with_wide_accesses_and_no_spills(
    dtype, classes, smoothing, softcap, monkeypatch, tmp_path
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = [f"*{dtype}", "*i64", "*fp32", "*fp32", f"*{dtype}", "i32", "i32", *["constexpr"] * 4]
    source = triton.compiler.ASTSource(
        kernel.cross_entropy,
        dict(zip(kernel.cross_entropy.arg_names, types, strict=True)),
        {"classes": classes, "smoothing": smoothing, "softcap": softcap, "block": kernel.BLOCK},
        {(index,): [["tt.divisibility", 16]] for index in (0, 4, 5)},
    )
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernel.WARPS})
    assert "ld.global.v4" in built.asm["ptx"] and "st.global.v4" in built.asm["ptx"]
    (tmp_path / "loss.cubin").write_bytes(built.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "loss.cubin"]
    )
    assert b" STACK:0 " in usage


def test_many_chunks_do_not_wear_down_the_weights_gradient(small_chunks):
    assert_as_close_as_stock(*operands(2048, dtype=BF16))


def test_its_gemms_run_on_our_kernels(small_chunks, interpreted):
    assert_as_close_as_stock(*operands(32, 64, dtype=BF16), within=1.25)
    kinds = [(each.layout, each.epilogue, each.out_dtype) for each in interpreted]
    chunk = [("rcr", "acc + row0", "bf16"), ("rrr", "", "fp32")]
    assert kinds == [*chunk, *[("crr", "", "fp32")] * 2, *chunk, *[("crr", "acc + full0", "fp32")] * 2]


@pytest.mark.parametrize(
    ("trained", "reduction", "gemms"),
    [
        ("xwb", "mean", 3),
        ("xw", "sum", 3),
        ("x", "mean", 2),
        ("w", "mean", 2),
        ("b", "sum", 1),
        ("xw", "none", 4),
    ],
)
def test_it_multiplies_only_for_what_is_trained(trained, reduction, gemms, small_chunks):
    x, weight, target, bias = tensors = operands()
    for name, each in zip("xwb", (x, weight, bias), strict=True):
        each.requires_grad_(name in trained)
    assert_as_close_as_stock(*tensors, reduction=reduction)
    for mode, count in ((torch.enable_grad, gemms), (torch.no_grad, 1), (torch.inference_mode, 1)):
        with mode(), FlopCounterMode(display=False) as counter, Inside():
            value = linear_cross_entropy(x, weight, target, bias, reduction=reduction).sum()
            if value.requires_grad:
                value.backward()
        assert counter.get_total_flops() == count * 2 * len(x) * weight.numel()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("rows", [0, 40])
def test_with_no_row_to_learn_from_it_gives_what_torch_gives(rows, reduction, either_route, monkeypatch):
    x, weight, target, bias = operands(rows)
    tensors = x, weight, target.fill_(-100), bias
    expected = step(stock, *tensors, reduction=reduction)
    for _ in range(2):
        actual = step(linear_cross_entropy, *tensors, reduction=reduction)
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=0, atol=0)
        monkeypatch.setattr(head, "is_one_chunk", lambda *_: False)  # as in a dynamic graph


@pytest.mark.parametrize("leading", [(), (4, 10), (2, 4, 5)])
def test_it_takes_any_leading_dimensions_and_strides(leading, either_route):
    x, weight, target, _ = operands(80)
    count = math.prod(leading)
    x, target, weight = x[: 2 * count : 2], target[: 2 * count : 2], weight.mT.contiguous().mT
    actual = step(linear_cross_entropy, x.view(*leading, -1), weight, target.view(leading), reduction="none")
    losses, of_x, of_weight = step(stock, x, weight, target, reduction="none")
    torch.testing.assert_close(actual, (losses.view(leading), of_x.view(*leading, -1), of_weight))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_it_follows_autocast(dtype, either_route):
    with torch.autocast("cpu", dtype):
        assert_as_close_as_stock(*operands(), factor=1024.3)


def test_small_probabilities_do_not_underflow_in_fp16(monkeypatch):
    monkeypatch.setattr(chunks, "ROWS", 16)
    x, weight, target, bias = operands(classes=40000, dtype=FP16)
    with torch.no_grad():
        bias[:100] -= 6
    tensors = x, weight, target.clamp(min=100), bias
    wide = [each.double() if each.is_floating_point() else each for each in tensors]
    exact = step(stock, *wide, factor=2.0**18)[2][:100]
    ours, theirs = (step(f, *tensors, factor=2.0**18)[2][:100] for f in (linear_cross_entropy, stock))
    assert error(ours, exact) <= 1.1 * error(theirs, exact) < 0.01


def test_a_grad_scaler_sees_an_overflow_and_recovers(either_route):
    x, weight, target, _ = operands()
    scaler, optimizer = (
        torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20),
        torch.optim.SGD([weight], 1),
    )
    expected = weight.detach() - step(stock, x, weight, target, factor=1)[2]
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", FP16):
            value = linear_cross_entropy(x, weight, target)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**10
    torch.testing.assert_close(weight.detach(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_and_a_second_backward_give_the_same_bits(is_reentrant, reduction, either_route):
    def function(*tensors):
        return linear_cross_entropy(*tensors, reduction=reduction).sum() * 0.3

    x, weight, target, bias = operands(dtype=BF16)
    expected = step(function, x, weight, target, bias, factor=1)[1:]
    for value in (
        function(x, weight, target, bias),
        checkpoint(function, x, weight, target, bias, use_reentrant=is_reentrant),
    ):
        for _ in range(2):
            x.grad = weight.grad = bias.grad = None
            value.backward(retain_graph=True)
            assert all(map(torch.equal, (x.grad, weight.grad, bias.grad), expected))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_its_gradient_can_be_differentiated_and_batched(reduction, either_route):
    _, weight, target, bias = operands()

    def derivatives(function):
        value = function(weight[:40].tanh(), weight, target, bias, reduction=reduction, softcap=3.0)
        grads = torch.stack([value.detach(), value.detach().cos()])
        batched = torch.autograd.grad(value, weight, grads, retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(value.square().sum(), weight, create_graph=True)
        return batched, first, torch.autograd.grad(first.square().mean(), (weight, bias))

    torch.testing.assert_close(derivatives(linear_cross_entropy), derivatives(stock), rtol=1e-4, atol=1e-3)


def test_what_only_torch_takes_goes_to_torch(small_chunks):
    x, weight, target, _ = (each.detach() for each in operands(classes=64, depth=128, dtype=BF16))
    packed = autogemm.PackedTensor.of(autogemm.quantize(weight, "int8").packed.encoded)
    for tensors in [
        (x.double(), weight.double(), target),
        (x, weight, torch.rand(40, 64).softmax(1)),
        (x, packed, target),
    ]:
        torch.testing.assert_close(linear_cross_entropy(*tensors), stock(*tensors))
    each_row = (torch.func.vmap(torch.func.grad(f), (0, None, 0)) for f in (linear_cross_entropy, stock))
    torch.testing.assert_close(*(f(x, weight, target.abs() % 64) for f in each_row))
    traced = torch.fx.symbolic_trace(lambda x, weight, target: linear_cross_entropy(x, weight, target))
    assert torch.equal(traced(x, weight, target), linear_cross_entropy(x, weight, target))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("target", lambda target: target.index_fill(0, torch.tensor(33), 75)),
        ("target", lambda target: target.index_fill(0, torch.tensor(0), -1)),
        ("target", lambda target: target.int()),
        ("target", lambda target: target.float()),
        ("target", lambda target: target[1:]),
        ("target", lambda target: target[:, None]),
        ("x", lambda x: x[:, 1:]),
        ("x", lambda x: x[0, 0]),
        ("x", lambda x: x.half()),
        ("weight", lambda weight: weight[None]),
        ("bias", lambda bias: bias[1:]),
        ("bias", lambda bias: bias.half()),
        ("reduction", lambda _: "average"),
        ("label_smoothing", lambda _: 1.5),
        ("ignore_index", lambda _: None),
    ],
)
def test_bad_input_gets_torchs_error(name, spoil, either_route):
    given = dict(zip(("x", "weight", "target", "bias"), operands(), strict=True))
    given[name] = spoil(given.get(name))
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)) as theirs:
        stock(**given)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        linear_cross_entropy(**given)


def test_bad_input_that_torch_has_no_words_for():
    x, weight, target, _ = operands()
    with pytest.raises(autogemm.AutogemmError, match="x is 4×10×16, but target is 10×4"):
        linear_cross_entropy(x.view(4, 10, 16), weight, target.view(10, 4))
    with pytest.raises(autogemm.AutogemmError, match="softcap must be a positive number or None, not 0"):
        linear_cross_entropy(x, weight, target, softcap=0)
    with pytest.raises(autogemm.AutogemmError, match="target must be a tensor, not list"):
        linear_cross_entropy(x, weight, target.tolist())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_compiled_graph_serves_any_number_of_rows(reduction, small_chunks):
    def function(x, weight, target, bias, **options):
        is_kept = target != 7  # a size that depends on data
        return linear_cross_entropy(x[is_kept], weight, target[is_kept], bias, **options)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((40, "default"), (9, "fail_on_recompile"), (50, "fail_on_recompile")):
        tensors = operands(rows, dtype=BF16)
        with torch.compiler.set_stance(stance):
            actual = step(compiled, *tensors, reduction=reduction, softcap=4.0)
        expected = step(function, *tensors, reduction=reduction, softcap=4.0)
        assert all(error(*pair) < 5e-3 for pair in zip(actual, expected, strict=True))


def test_the_loops_operator_passes_opcheck(small_chunks):
    x, weight, target, bias = (each.detach() for each in operands())
    for scales, needs in ((None, [False] * 3), (torch.rand(40), [True] * 3)):
        torch.library.opcheck(
            torch.ops.autogemm.head, (x, weight, bias, target, scales, needs, -100, 0.1, None)
        )


class Peak(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors that are made under it."""

    def __init__(self):
        super().__init__()
        self.bytes, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for is_new, values in enumerate((args, result)):
            for storage in (x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)):
                self._alive.setdefault(storage, storage.nbytes() * is_new)
        self.bytes = max(self.bytes, sum(self._alive.values()))
        return result


@pytest.mark.parametrize(("is_trained", "gigabytes"), [(True, 3.35), (False, 0.69)])
def test_a_large_head_takes_under_a_third_of_stocks_memory(is_trained, gigabytes, monkeypatch):
    """Meta tensors go the GPU's way, with torch's GEMMs. The kernel allocates only the losses."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(loss.Loss, "_launch", lambda self, logits, target, *_: target.float())

    def peak(function):
        x = torch.empty(8192, 4096, dtype=BF16, device="meta", requires_grad=True)
        weight, target = x.new_empty(128256, 4096).requires_grad_(is_trained), x.new_empty(8192).long()
        with Peak() as counted, Inside():
            function(x, weight, target).backward()
        return round(counted.bytes / 1e9, 2)

    assert peak(linear_cross_entropy) == gigabytes < peak(stock) / 3 == 12.61 / 3
