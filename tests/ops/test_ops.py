"""The tensor functions against torch: on a planted kernel that always wins, and with no kernel at all."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from routes import choose_without_timing, tune_at_once
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import autogemm
from autogemm.errors import InputError
from autogemm.runtime import host

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
VIEWS = {
    "dense": lambda rows, cols: torch.randn(rows, cols),
    "transposed": lambda rows, cols: torch.randn(cols, rows).T,
    "window": lambda rows, cols: torch.randn(2 * rows, 2 * cols)[1 : rows + 1, :cols],
    "misaligned": lambda rows, cols: torch.randn(rows * cols + 1)[1:].view(rows, cols),
    "gapped": lambda rows, cols: torch.randn(2 * rows, 3 * cols)[::2, ::3],
    "broadcast": lambda rows, cols: torch.randn(cols).expand(rows, cols),
    "overlapping": lambda rows, cols: torch.randn(rows + cols).as_strided((rows, cols), (1, 1)),
}


@pytest.fixture(params=["kernel", "torch wins", "no family"])
def ran(request, monkeypatch, launches, no_results):
    """`ran(n)` says whether kernels were launched n times since it was last asked, where there are any."""
    torch.manual_seed(0)
    has_kernel = request.param == "kernel"
    if request.param != "no family":
        request.getfixturevalue("planted")
        tune_at_once(monkeypatch, choose_without_timing if has_kernel else lambda *_: None)

    def check(count):
        seen = len(launches)
        launches.clear()
        return seen == count * has_kernel

    return check


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)


def randoms(*shapes, **options):
    return [torch.randn(shape, **options) for shape in shapes]


def torch_linear(x, weight, bias=None, activation=None, residual=None):
    y = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return y if residual is None else y + residual


def test_matmul_takes_torchs_shapes(ran):
    lefts, rights = (
        [(4,), (3, 4), (1, 4), (2, 3, 4), (5, 1, 3, 4)],
        [(4,), (4, 6), (4, 1), (2, 4, 6), (1, 4, 6)],
    )
    for a, b in itertools.starmap(randoms, itertools.product(lefts, rights)):
        product = autogemm.matmul(a, b)
        same(product, a @ b)
        assert product.is_contiguous() and ran(1), (a.shape, b.shape)


def test_any_strides_give_the_right_result_on_later_calls_too(ran):
    for left, right, _ in itertools.product(VIEWS.values(), VIEWS.values(), range(2)):
        a, b, c = left(5, 4), right(4, 8), left(5, 8)
        same(autogemm.matmul(a, b), a @ b)
        same(autogemm.addmm(c, a, b), torch.addmm(c, a, b))
        assert ran(2)


def test_batches_that_do_not_fold_are_copied_for_each_call(ran):
    for _ in range(2):
        x, weight = torch.randn(3, 2, 4).transpose(0, 1), torch.randn(5, 4)
        same(autogemm.linear(x, weight), F.linear(x, weight))
    assert ran(2)


def test_a_negated_view_keeps_its_sign(ran):
    a, b = torch.randn(3, 4, dtype=torch.complex64), torch.randn(4, 5)
    for view in (a.imag, a.conj().imag):
        same(autogemm.matmul(view, b), view @ b)
        assert ran(0 if view.is_neg() else 1)


@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (3, 5), (2, 1, 5), (2, 3, 5)])
def test_addmm_broadcasts_and_scales(shape, ran):
    a, b, c = randoms((2, 3, 4), (2, 4, 5), shape)
    for alpha, beta in ((2, -0.5), (0.25, 3), (2, 0)):
        same(autogemm.addmm(c, a, b, alpha=alpha, beta=beta), torch.baddbmm(c, a, b, alpha=alpha, beta=beta))
    assert ran(3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear(activation, ran):
    for lead in ((), (3,), (2, 3)):
        x, weight, bias, residual = randoms((*lead, 4), (5, 4), (5,), (*lead, 5))
        same(
            autogemm.linear(x, weight, bias, activation=activation, residual=residual),
            torch_linear(x, weight, bias, activation, residual),
        )
    assert ran(3)


def test_a_residual_may_broadcast_or_promote_the_output(ran):
    x, weight = randoms((3, 4), (5, 4))
    for residual in (torch.randn(5), torch.randn(2, 3, 5), torch.randn(3, 5).double()):
        same(autogemm.linear(x, weight, residual=residual), F.linear(x, weight) + residual)
    assert ran(3)


def test_gated_linear_takes_the_halves_of_a_merged_weight(ran):
    gate, up = torch.randn(10, 4).chunk(2)
    for x in randoms((4,), (2, 3, 4)):
        same(autogemm.gated_linear(x, gate, up), F.silu(x @ gate.T) * (x @ up.T))
    assert ran(2)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_sizes_of_zero_and_one(requires_grad, ran):
    for m, n, k in itertools.product((0, 1), repeat=3):
        x, weight, bias = randoms((m, k), (n, k), (n,), requires_grad=requires_grad)
        same(autogemm.matmul(x, weight.T), x @ weight.T)
        same(
            autogemm.addmm(bias, x, weight.T, alpha=2, beta=3),
            torch.addmm(bias, x, weight.T, alpha=2, beta=3),
        )
        same(autogemm.linear(x, weight, bias), F.linear(x, weight, bias))
        if requires_grad:
            ours, theirs = (f(x, weight, bias).sum() for f in (autogemm.linear, F.linear))
            same(torch.autograd.grad(ours, (x, weight, bias)), torch.autograd.grad(theirs, (x, weight, bias)))
        else:
            same(autogemm.gated_linear(x, weight, weight), F.silu(x @ weight.T) * (x @ weight.T))
        assert ran((6 if requires_grad else 4) * m * n * k), (m, n, k)


def test_special_values(ran):
    a, b = randoms((3, 4), (4, 5))
    nans = torch.full((3, 5), math.nan)
    same(autogemm.addmm(nans, a, b, beta=0), a @ b)
    a[0, 0], a[1, 1] = math.inf, math.nan
    same(autogemm.matmul(a, b), a @ b)
    assert ran(2)
    same(autogemm.addmm(b[0], a, b, alpha=0), torch.addmm(b[0], a, b, alpha=0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64, torch.bfloat16])
def test_dtypes_with_no_kernel_go_to_torch(dtype, ran):
    a, b = (3 * torch.randn(4, 4)).to(dtype), (3 * torch.randn(4, 4)).to(dtype)
    same(autogemm.matmul(a, b), a @ b)
    same(autogemm.addmm(a, a, b), torch.addmm(a, a, b))
    same(autogemm.linear(a, b), F.linear(a, b))
    assert ran(0)


@pytest.mark.filterwarnings("ignore:An output with one or more elements")  # as torch.matmul warns
def test_out_is_filled_whatever_its_strides_and_nothing_else_is(ran):
    a, b = randoms((5, 4), (4, 8))
    for name in ("dense", "transposed", "window", "misaligned", "gapped"):
        out = VIEWS[name](5, 8)
        buffer = torch.empty(0).set_(out.untyped_storage()).zero_()
        assert autogemm.matmul(a, b, out=out) is out
        same(out, a @ b)
        assert buffer.count_nonzero() == out.numel()
    assert ran(4)
    same(autogemm.matmul(a, b, out=torch.empty(0)), a @ b)
    same(autogemm.matmul(a[0], b, out=torch.empty(8)), a[0] @ b)
    swapped = torch.empty(5, 2, 8).transpose(0, 1)
    same(autogemm.matmul(a.expand(2, 5, 4), b, out=swapped), (a @ b).expand(2, 5, 8))


def test_out_may_be_the_addend_and_autograd_sees_it_change(ran):
    a, b, c = randoms((4, 4), (4, 4), (4, 4))
    expected = torch.addmm(c, a, b)
    same(autogemm.addmm(c, a, b, out=c), expected)
    loss = (c * torch.ones(4, requires_grad=True)).sum()
    autogemm.matmul(a, b, out=c)
    assert ran(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_result_can_be_changed_in_place_under_autograd(ran):
    a, b, shift = *randoms((4, 4), (4, 4)), torch.ones(4, requires_grad=True)
    for y in (
        autogemm.addmm(a, a, b),
        autogemm.addmm(a, a, b, beta=0),
        autogemm.matmul(a[0], b),
        autogemm.linear(a[0], b),
        autogemm.linear(a, b, shift),
    ):
        assert y.add_(shift).requires_grad
    assert ran(5)


DERIVED = 1 + 2 + 2 + 3 * 2  # launches for a GEMM: itself, its gradients twice, and those of all three


def same_derivatives(ours, theirs, tensors):
    def derivatives(function):
        y = function(*tensors)
        plain = torch.autograd.grad(y.sin().sum(), tensors, retain_graph=True)
        first = torch.autograd.grad(y.sin().sum(), tensors, create_graph=True)
        return y, plain, first, torch.autograd.grad(sum(g.square().sum() for g in first), tensors)

    torch.testing.assert_close(derivatives(ours), derivatives(theirs), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives_of_linear(activation, ran):
    same_derivatives(
        lambda x, w, b, r: autogemm.linear(x, w, b, activation=activation, residual=r),
        lambda x, w, b, r: torch_linear(x, w, b, activation, r),
        randoms((2, 3, 4), (5, 4), (5,), (2, 3, 5), requires_grad=True),
    )
    assert ran(DERIVED)


def test_first_and_second_derivatives_of_the_others(ran):
    for shapes in (((3, 4), (2, 4, 5)), ((2, 1, 3, 4), (3, 4, 5)), ((4,), (4, 5)), ((2, 3, 4), (4,))):
        same_derivatives(autogemm.matmul, torch.matmul, randoms(*shapes, requires_grad=True))
    same_derivatives(
        lambda *tensors: autogemm.addmm(*tensors, alpha=0.5, beta=-2),
        lambda *tensors: torch.addmm(*tensors, alpha=0.5, beta=-2),
        randoms((3, 1), (3, 4), (4, 5), requires_grad=True),
    )
    same_derivatives(
        autogemm.gated_linear,
        lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T),
        randoms((3, 4), (5, 4), (5, 4), requires_grad=True),
    )
    assert ran(7 * DERIVED)


def test_the_backward_pass_runs_on_kernels_and_only_as_far_as_needed(ran):
    x, weight = torch.randn(3, 4), torch.nn.Parameter(torch.randn(5, 4))
    autogemm.linear(x, weight).sum().backward()
    assert ran(2)
    autogemm.linear(x.requires_grad_(), weight).sum().backward()
    assert ran(3)


def test_a_gradient_with_no_storage_reaches_no_kernel(ran):
    x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4)
    autogemm.linear(x, weight).sum().backward()  # a route for gradients of this shape is now known
    assert ran(2)
    (grad,) = torch.autograd.grad(torch.sgn(autogemm.linear(x, weight)).sum(), x)
    assert not grad.any() and ran(1)
    assert not autogemm.matmul(torch._efficientzerotensor((7, 5))[4:], weight).any() and ran(0)


@pytest.mark.parametrize(("override", "is_allowed"), [("0", False), ("", True)])
def test_nvidias_override_forbids_tf32(override, is_allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert host.allows_tf32() is is_allowed


def test_autocast_casts_as_torch_does(ran):
    x, weight, bias, residual = tensors = randoms((3, 8), (8, 8), (8,), (3, 8), requires_grad=True)

    def outcome(linear, matmul, addmm):
        with torch.autocast("cpu", torch.bfloat16):
            ys = (
                linear(x, weight, bias, activation="gelu", residual=residual),
                matmul(x, weight),
                addmm(bias, x, weight),
            )
        return ys, torch.autograd.grad(sum(y.sum() for y in ys), tensors)

    ours, theirs = (
        outcome(autogemm.linear, autogemm.matmul, autogemm.addmm),
        outcome(torch_linear, torch.matmul, torch.addmm),
    )
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.1)
    assert ran(0)  # the planted family takes only fp32


def layer(x, weight, bias):
    hidden = autogemm.linear(x, weight, bias, activation="gelu", residual=x)
    return autogemm.addmm(
        bias, autogemm.gated_linear(hidden, weight, weight), autogemm.matmul(weight, weight)
    )


def torch_layer(x, weight, bias):
    hidden = F.linear(torch_linear(x, weight, bias, "gelu", x), weight)
    return torch.addmm(bias, F.silu(hidden) * hidden, weight @ weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_modes_and_subclasses_see_torchs_operations(ran):
    xs, weight, bias = (tensor / 2 for tensor in randoms((2, 3, 4), (4, 4), (4,)))

    def counted(function):
        with FlopCounterMode(display=False) as counter:
            function(xs[0])
        return counter.get_total_flops() > 0

    def tangent(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(*xs))).tangent

    for use in (
        lambda function: torch.vmap(function)(xs),
        lambda function: torch.func.jacrev(function)(xs[0]),
        lambda function: torch.fx.experimental.proxy_tensor.make_fx(function)(xs[0])(xs[1]),
        counted,
        tangent,
    ):
        same(use(lambda x: layer(x, weight, bias)), use(lambda x: torch_layer(x, weight, bias)))
    assert ran(0)
    same(layer(TwoTensor(xs[0].clone(), xs[1].clone()), weight, bias).b, torch_layer(xs[1], weight, bias))
    same(autogemm.matmul(xs[0].to_sparse(), weight), xs[0] @ weight)
    assert layer(*(tensor.to("meta") for tensor in (xs[0], weight, bias))).shape == (3, 4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: autogemm.grouped_mm(a, b[None], torch.tensor([3], dtype=torch.int32)),
        lambda a, b: torch.ops.autogemm.matmul(a, b),
        lambda a, b: torch.ops.autogemm.gemm([a, b], "{}"),
    ],
    ids=["grouped_mm", "a named operator", "the operator"],
)
def test_the_operator_keeps_tangents_and_works_under_func_grad(product, ran):
    a, tangent, b = randoms((3, 4), (3, 4), (4, 4))
    with forward_ad.dual_level():
        same(forward_ad.unpack_dual(product(forward_ad.make_dual(a, tangent), b)).tangent, tangent @ b)
    same(torch.func.grad(lambda x: (product(x, b) * tangent).sum())(a), tangent @ b.T)
    assert ran(0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_linear_takes_nested_tensors(layout, ran):
    *sequences, weight = randoms((2, 4), (3, 4), (5, 4))
    y = autogemm.linear(torch.nested.nested_tensor(sequences, layout=layout), weight)
    same(list(y.unbind()), [F.linear(x, weight) for x in sequences])
    assert ran(0)


def test_batched_gradients(ran):
    x, weight = randoms((3, 4), (5, 4))
    ours, theirs = (
        torch.autograd.functional.jacobian(f, (x, weight), vectorize=True)
        for f in (autogemm.linear, F.linear)
    )
    same(ours, theirs)
    assert ran(1)  # the forward: batched gradients have no memory of their own


def test_torch_compile_traces_one_graph():
    def model(x, weight, bias, integers):
        narrow, one = weight.to(torch.float8_e4m3fn), torch.ones(())
        scaled = (
            autogemm.scaled_mm(narrow, narrow.T, one, one),
            autogemm.scaled_mm(integers[0], integers[0].T, one, one),
        )
        return layer(x, weight, bias), autogemm.matmul(integers, integers[0]), scaled

    tensors = *randoms((3, 16), (16, 16), (16,)), torch.randint(-128, 128, (2, 16, 16), dtype=torch.int8)
    same(torch.compile(model, backend="eager", fullgraph=True)(*tensors), model(*tensors))


ONES = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: autogemm.matmul(ONES, torch.ones(5, 4)), "their K are 4 and 5"),
        (lambda: autogemm.matmul(ONES, ONES.half()), "b is torch.float16"),
        (lambda: autogemm.matmul(ONES, ONES.to("meta")), "b is on meta"),
        (lambda: autogemm.matmul(ONES, [[1.0]]), "b must be a tensor"),
        (lambda: autogemm.matmul(ONES[0, 0], ONES), "at least one dimension"),
        (lambda: autogemm.matmul(ONES.expand(2, 4, 4), ONES.expand(3, 4, 4)), "do not broadcast"),
        (lambda: autogemm.matmul(*[ONES.to(torch.float8_e4m3fn)] * 2), "scaled_mm"),
        (lambda: autogemm.matmul(ONES, ONES, out=torch.empty(3, 3)), "out is 3×3"),
        (lambda: autogemm.matmul(ONES, ONES, out=ONES.half()), "out is torch.float16"),
        (lambda: autogemm.matmul(ONES, ONES, out=torch.empty(4).expand(4, 4)), "share memory"),
        (lambda: autogemm.matmul(ONES, ONES, out=torch.empty(4, 4, requires_grad=True)), "autograd"),
        (lambda: autogemm.addmm(torch.ones(3), ONES, ONES), "c is 3"),
        (lambda: autogemm.addmm(None, ONES, ONES), "c must be a tensor"),
        (lambda: autogemm.addmm(ONES, ONES, ONES, alpha="2"), "alpha must be a number"),
        (lambda: autogemm.addmm(ONES, ONES[None], ONES), "two matrices or batches"),
        (lambda: autogemm.scaled_mm(ONES.char(), ONES.char().T, *[torch.ones(1, 1, 1)] * 2), "scales are"),
        (lambda: autogemm.linear(ONES, torch.ones(4, 5)), "weight is 4×5"),
        (lambda: autogemm.linear(ONES, ONES, torch.ones(3)), "bias is 3"),
        (lambda: autogemm.linear(ONES, ONES, torch.ones(4).half()), "bias.* is torch.float16"),
        (lambda: autogemm.linear(ONES, ONES, residual=torch.ones(3)), "residual is 3"),
        (lambda: autogemm.linear(ONES, ONES, residual=1.0), "residual must be a tensor"),
        (lambda: autogemm.linear(ONES, ONES, activation=F.relu), "activation must be one of"),
        (lambda: autogemm.gated_linear(ONES, ONES, ONES[:2]), "both must be"),
        (lambda: autogemm.gated_linear(ONES, ONES, ONES, activation=None), "activation must be one of"),
    ],
)
def test_bad_input_gets_one_line(call, cause, ran):
    with pytest.raises(InputError, match=cause) as caught:
        call()
    assert "\n" not in str(caught.value)
    assert ran(cause == "residual is 3")  # which is added to the product, as it may broadcast that
