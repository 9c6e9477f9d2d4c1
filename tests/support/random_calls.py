"""Random calls of the tensor functions, legal and not, each with its result in float64."""

import functools
import itertools
import math
import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import autogemm
from autogemm.problem.formats import Format

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
# Of 1 + |value|. Products come out near 1, and torch rounds after each step.
TOLERANCES = {BF16: 0.04, FP16: 0.006, FP32: 1e-4, torch.float64: 1e-9, torch.int32: 0}


@dataclass
class Call:
    function: object
    args: list
    kwargs: dict = field(default_factory=dict)
    expected: torch.Tensor | None = None  # None for a call that must be refused
    dtype: torch.dtype | None = None
    least_tolerance: float = 0
    out: tuple | None = None  # the shape and dtype of a tensor to pass as `out`
    autocast: bool = False
    has_gradients: bool = True

    def arguments(self):
        """With a new `out` each time, so that no route can pass on another's result."""
        if self.out is None:
            return self.args, self.kwargs
        out = torch.full(self.out[0], 77, dtype=self.out[1], device=self.args[-1].device)
        return self.args, {**self.kwargs, "out": out}

    def __str__(self):
        def show(x):
            is_tensor = isinstance(x, torch.Tensor)
            grad = " with grad" * (is_tensor and x.requires_grad)
            return (
                f"{x.dtype}{list(x.shape)}/{x.stride()}+{x.storage_offset()}{grad}" if is_tensor else repr(x)
            )

        words = [*map(show, self.args), *(f"{name}={show(x)}" for name, x in self.kwargs.items())]
        return f"{self.function.__name__}({', '.join(words)}) out={self.out} autocast={self.autocast}"


class Caller:
    def __init__(self, seed, device):
        self.rng, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(seed)
        self.is_tidy = self.rng.random() < 0.5  # sizes and layouts as models have them

    def call(self):
        makers = (self.matmul, self.addmm, self.linear, self.gated_linear, self.scaled_mm, self.grouped_mm)
        makers += (self.quantized, self.scaled_grouped_mm, self.experts)
        call = self.rng.choices(makers, (3, 2, 3, 1, 4, 2, 3, 1, 2))[0]()
        if self.rng.random() < 0.25:
            self.spoil(call)
        elif call.out is None and self.rng.random() < 0.15:
            for tensor in (*call.args, *call.kwargs.values()):
                if (
                    isinstance(tensor, torch.Tensor)
                    and tensor.dtype in (BF16, FP16, FP32)
                    and call.has_gradients
                ):
                    tensor.requires_grad_()
        return call

    def size(self):
        return self.rng.choice(
            (16, 32, 48, 128, 272) if self.is_tidy else (0, 1, 1, 3, 8, 17, 24, 60, 64, 200)
        )

    def rows(self):
        return self.rng.choice((1, 4, 17, 32, 130)) if self.is_tidy else self.size()

    def floats(self):
        return self.rng.choice((BF16, BF16, FP16, FP32, FP32) + (torch.float64,) * (not self.is_tidy))

    def tensor(self, shape, dtype, scale=1.0, layouts=("dense", "transposed", "window", "shifted", "gapped")):
        if dtype == INT8:
            values = torch.randint(-128, 128, shape, generator=self.generator)
        else:
            values = torch.randn(shape, generator=self.generator) * scale
        empty = functools.partial(torch.empty, dtype=dtype, device=self.device)
        layout = "dense" if self.is_tidy or not shape else self.rng.choice(("dense", *layouts))
        if layout == "transposed" and len(shape) > 1:
            tensor = empty((*shape[:-2], shape[-1], shape[-2])).mT
        elif layout == "window":
            tensor = empty((*shape[:-1], shape[-1] + 16))[..., : shape[-1]]
        elif layout == "shifted":
            tensor = empty(math.prod(shape) + 1)[1:].view(shape)
        elif layout == "gapped":
            tensor = empty((*shape[:-1], 2 * shape[-1]))[..., ::2]
        else:
            tensor = empty(shape)
        return tensor.copy_(values).detach()

    def weight(self, shape, dtype, k, **options):
        return self.tensor(shape, dtype, max(k, 1) ** -0.5, **options)

    def maybe_out(self, call):
        if self.rng.random() < 0.25:
            call.out = self.rng.choice((call.expected.shape, (0,))), call.dtype
        return call

    def matmul(self):
        m, n, k, dtype = (
            self.rows(),
            self.size(),
            self.size(),
            self.rng.choice((self.floats(),) * 2 + (INT8,)),
        )
        left = self.rng.choice(((m, k), (m, k), (k,), (2, m, k), (2, 1, m, k)))
        right = self.rng.choice(((k, n), (k, n), (k,), (2, k, n)))
        a, b = self.tensor(left, dtype), self.weight(right, dtype, k)
        result_dtype = torch.int32 if dtype == INT8 else dtype
        return self.maybe_out(Call(autogemm.matmul, [a, b], {}, a.double() @ b.double(), result_dtype))

    def addmm(self):
        m, n, k, dtype = self.rows(), self.size(), self.size(), self.floats()
        batch = self.rng.choice(((), (), (3,)))
        c = self.tensor(self.rng.choice(((), (n,), (m, 1), (m, n), (*batch, m, n))), dtype)
        a, b = self.tensor((*batch, m, k), dtype), self.weight((*batch, k, n), dtype, k)
        alpha, beta = self.rng.choice(((1, 1), (1, 1), (0.5, -1.5), (2, 0), (0, 1)))
        expected = alpha * a.double() @ b.double() + beta * c.double()
        return self.maybe_out(
            Call(autogemm.addmm, [c, a, b], {"alpha": alpha, "beta": beta}, expected, dtype)
        )

    def linear(self):
        m, n, k, dtype = self.rows(), self.size(), self.size(), self.floats()
        lead = self.rng.choice(((m,), (m,), (2, m), ()))
        x, weight = self.tensor((*lead, k), dtype), self.weight((n, k), dtype, k)
        bias, residual = (
            None if shape is None else self.tensor(shape, dtype)
            for shape in (
                self.rng.choice((None, None, (n,), (n,), (n,), (), (1,), (*lead, n))),
                self.rng.choice((None, None, None, (*lead, n), (n,))),
            )
        )
        activation = self.rng.choice((None, None, *ACTIVATIONS))
        y = ACTIVATIONS[activation](x.double() @ weight.double().T + (0 if bias is None else bias.double()))
        y = y if residual is None else y + residual.double()
        call = Call(
            autogemm.linear, [x, weight, bias], {"activation": activation, "residual": residual}, y, dtype
        )
        if dtype == FP32 and self.rng.random() < 0.3:
            call.autocast, call.least_tolerance = True, TOLERANCES[BF16]
            call.dtype = BF16 if residual is None else FP32
        return call

    def gated_linear(self):
        m, n, k, dtype = self.rows(), self.size(), self.size(), self.floats()
        x = self.tensor((*self.rng.choice(((m,), (2, m), ())), k), dtype)
        gate, up = (half.detach() for half in self.weight((2, n, k), dtype, k))
        activation = self.rng.choice(("silu", "silu", "gelu_tanh"))
        expected = ACTIVATIONS[activation](x.double() @ gate.double().T) * (x.double() @ up.double().T)
        return Call(autogemm.gated_linear, [x, gate, up], {"activation": activation}, expected, dtype)

    def scaled_mm(self):
        m, n = self.rows(), self.rng.choice((self.size(), 256, 1000))
        k = self.rng.choice((self.size(), 512, 768, 1408))
        scaling = self.rng.choice(("tensor", "row", "block"))
        pairs = [(E4M3, E4M3)] * 4 + [(E5M2, E4M3), (E5M2, E5M2)] + [(INT8, INT8)] * 2 * (scaling != "block")
        types, k_major = self.rng.choice(pairs), ("window", "shifted")
        a, b = (
            self.tensor((m, k), types[0], layouts=k_major),
            self.tensor((n, k), types[1], layouts=k_major).T,
        )
        k_blocks, n_blocks = -(-k // 128), -(-n // 128)
        shapes = {
            "tensor": [self.rng.choice(((), (1,), (1, 1))) for _ in "ab"],
            "row": [(m, 1), (1, n)],
            "block": [(m, k_blocks), (k_blocks, n_blocks)],
        }[scaling]
        size = max(k, 1) ** -0.25 / (74 if a.dtype == INT8 else 1)
        scales = [self.tensor(shape[::-1], FP32) for shape in shapes]
        scales = [(x.mT if x.dim() == 2 else x).detach().sigmoid_().add_(0.5).mul_(size) for x in scales]
        wide_a, wide_b = (scale.double() for scale in scales)
        if scaling == "block":
            along_k, along_n = (torch.arange(count, device=self.device) // 128 for count in (k, n))
            wide_a, wide_b = wide_a[:, along_k], wide_b[along_k][:, along_n]
        dtype = self.rng.choice((BF16, BF16, BF16, FP16, FP32))
        bias = self.tensor((n,), self.rng.choice((dtype, dtype, FP32))) if self.rng.random() < 0.3 else None
        expected = (a.double() * wide_a) @ (b.double() * wide_b) + (0 if bias is None else bias.double())
        options = {"bias": bias, "out_dtype": dtype, "use_fast_accum": self.rng.random() < 0.2}
        return Call(autogemm.scaled_mm, [a, b, *scales], options, expected, dtype, 0.03 * (a.dtype != INT8))

    def grouped_mm(self):
        m, n, k, groups = self.rows(), self.size(), self.size(), self.rng.choice((1, 3, 5))
        dtype = self.rng.choice((BF16, BF16, FP16, FP32))
        a, b = self.tensor((m, k), dtype), self.weight((groups, n, k), dtype, k).mT
        ends = self.ends(m, groups)
        bias = self.tensor((groups, n), dtype) if self.rng.random() < 0.4 else None
        parts = [
            a[start:end].double() @ b[group].double() + (0 if bias is None else bias[group].double())
            for group, (start, end) in enumerate(itertools.pairwise([0, *ends]))
        ]
        offs = torch.tensor(ends, dtype=torch.int32, device=self.device)
        return Call(autogemm.grouped_mm, [a, b.detach(), offs], {"bias": bias}, torch.cat(parts), dtype)

    def ends(self, m, groups):
        return [*sorted(self.rng.randint(0, m) for _ in range(groups - 1)), m]

    def packed(self, shape, dtype, name):
        """With the weight that it stands for."""
        sizes = [size for size in Format.known[name].groups if shape[-1] % size == 0]
        zero_points = name == "int4" and self.rng.random() < 0.5
        weight = self.weight(shape, dtype, shape[-1])
        weight = autogemm.quantize(weight, name, self.rng.choice(sizes), zero_points=zero_points)
        return weight, weight.dequantize().double()

    def quantized(self):
        m, n, k = self.rows(), self.size() + (not self.is_tidy), self.rng.choice((32, 96, 256, 384))
        dtype, name = self.rng.choice((BF16, FP16)), self.rng.choice(list(Format.known))
        lead, activation = self.rng.choice(((m,), (2, m), ())), self.rng.choice(list(ACTIVATIONS))
        x, (weight, plain) = self.tensor((*lead, k), dtype), self.packed((n, k), dtype, name)
        if activation and self.rng.random() < 0.3:
            up, other = self.packed((n, k), dtype, name)
            expected = ACTIVATIONS[activation](x.double() @ plain.T) * (x.double() @ other.T)
            return Call(autogemm.gated_linear, [x, weight, up], {"activation": activation}, expected, dtype)
        bias, residual = (
            self.tensor(shape, dtype) if self.rng.random() < 0.5 else None for shape in ((n,), (*lead, n))
        )
        y = ACTIVATIONS[activation](x.double() @ plain.T + (0 if bias is None else bias.double()))
        options = {"activation": activation, "residual": residual}
        return Call(
            autogemm.linear, [x, weight, bias], options, y if residual is None else y + residual, dtype
        )

    def scaled_grouped_mm(self):
        m, n, k, groups = (
            self.rows(),
            self.size(),
            self.rng.choice((self.size() + 1, 384)),
            self.rng.choice((1, 4)),
        )
        a, b = (self.tensor(shape, E4M3, layouts=("window", "shifted")) for shape in ((m, k), (groups, n, k)))
        along_k, along_n = (torch.arange(count, device=self.device) // 128 for count in (k, n))
        has_blocks, depth = self.rng.random() < 0.5, -(-k // 128)
        shapes = ((m, depth), (groups, depth, -(-n // 128))) if has_blocks else ((m,), (groups, n))
        scale_a, scale_b = (self.tensor(shape, FP32).sigmoid_().add_(0.5).mul_(k**-0.25) for shape in shapes)
        wide_a = a.double() * (scale_a[:, along_k] if has_blocks else scale_a[:, None])
        wide_b = b.mT.double() * (scale_b[:, along_k][..., along_n] if has_blocks else scale_b[:, None])
        ends = self.ends(m, groups)
        expected = torch.cat(
            [wide_a[i:j] @ each for i, j, each in zip([0, *ends], ends, wide_b, strict=False)]
        )
        arguments = [a, b.mT, scale_a, scale_b, torch.tensor(ends, dtype=torch.int32, device=self.device)]
        return Call(autogemm.scaled_grouped_mm, arguments, {}, expected, BF16, has_gradients=False)

    def experts(self):
        tokens, count, top, dtype = (
            self.rows(),
            self.rng.choice((1, 6)),
            self.rng.choice((1, 2)),
            self.rng.choice((BF16, FP16)),
        )
        name = self.rng.choice((None, self.rng.choice(list(Format.known))))
        hidden, inner = (
            self.rng.choice((64, 96, 128)) if name else self.size() + (not self.is_tidy) for _ in "hi"
        )
        (gate_up, first), (down, second) = (
            self.packed(shape, dtype, name)
            if name
            else (w := self.weight(shape, dtype, shape[-1]), w.double())
            for shape in ((count, 2 * inner, hidden), (count, hidden, inner))
        )
        x, weights = (
            self.tensor((tokens, hidden), dtype),
            self.tensor((tokens, top), self.rng.choice((dtype, FP32)), 0.5),
        )
        indices = torch.randint(-1, count + 1, (tokens, top), generator=self.generator).to(self.device)
        gate, up = (x.double() @ first.mT).chunk(2, -1)
        shares = (weights * (indices == torch.arange(count, device=self.device)[:, None, None])).sum(
            2, keepdim=True
        )
        expected = (F.silu(gate) * up @ second.mT * shares).sum(0)
        return Call(autogemm.experts, [x, gate_up, down, indices, weights], {}, expected, dtype)

    def spoil(self, call):
        """Makes one argument wrong."""
        name, args, options = call.function.__name__, call.args, call.kwargs
        first = int(name == "addmm")
        a, b = args[first : first + 2]
        b = b.dequantize() if isinstance(b, autogemm.QuantizedWeight) else b
        other = FP16 if a.dtype != FP16 else FP32
        changes = [
            (args, first, a.new_zeros((*a.shape[:-1], a.shape[-1] + 1))),
            (args, first + 1, b.to(other if not call.autocast else torch.float64)),
            (args, first + 1, b.to("meta")),
            (args, first + 1, [[1.0]]),
        ]
        wide = torch.ones((2, 999), device=self.device)
        changes += {
            "matmul": [(args, 0, a.new_zeros(())), (options, "out", wide.to(call.dtype))],
            "addmm": [(args, 0, wide.to(a.dtype)), (args, 0, args[0].to(other)), (options, "alpha", "2")],
            "linear": [
                (args, 2, wide[0].to(a.dtype)),
                (options, "activation", "swish"),
                (options, "residual", 1),
            ],
            "gated_linear": [(args, 2, wide.to(a.dtype)), (options, "activation", None)],
            "scaled_mm": [
                (args, 2, wide),
                (args, 2, wide[0, 0].double()),
                (args, 3, wide[0]),
                (options, "bias", wide[0]),
                (options, "out_dtype", torch.int32),
            ],
            "grouped_mm": [
                (args, 2, torch.zeros(len(b), device=self.device).long()),
                (args, 2, wide[0].int()),
                (args, 2, None),
                (options, "bias", wide.to(a.dtype)),
            ],
            "scaled_grouped_mm": [(args, 2, wide), (args, 4, wide[0].int()), (options, "out_dtype", INT8)],
            "experts": [
                (args, 2, wide),
                (args, 3, wide.long()),
                (args, 4, wide),
                (options, "activation", "swish"),
            ],
        }[name]
        where, key, value = self.rng.choice(changes)
        where[key], call.expected, call.out = value, None, None
