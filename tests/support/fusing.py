"""Traces a function as Inductor would, and finds and applies its fusions."""

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from autogemm.inductor.graph import sites
from autogemm.inductor.graph.fusions import Finder
from autogemm.inductor.graph.rewrite import Rewriter

aten = torch.ops.aten


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def operands(dtype=torch.float32):
    """x, two weights, a bias and a residual."""
    shapes = (2, 3, 8), (16, 8), (16, 8), (16,), (2, 3, 16)
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / 2).to(dtype) for shape in shapes]


def trace(function, *args, mode="fake"):
    module = make_fx(function, select_decomp_table(), tracing_mode=mode)(*args)
    view_to_reshape(module)
    for node in module.graph.find_nodes(op="call_function", target=aten.add_.Scalar):
        node.target = aten.add.Scalar  # as AOTAutograd would have made it
    module.graph.eliminate_dead_code()
    return module


def products(module):
    return [site for site in map(sites.read, module.graph.nodes) if site]


def rewriter(module):
    first = next(node for node in module.graph.nodes if node.op == "placeholder")
    return V.set_fake_mode(first.meta["val"].fake_mode), Rewriter(module.graph)


def find(module, extended=False):
    return Finder(module.graph, products(module), lambda _: True, extended).find()


def apply(module, fusions):
    fake_mode, rewriting = rewriter(module)
    with fake_mode, rewriting:
        for fusion in fusions:
            rewriting.fuse(fusion)


def fused(function, *args, extended=False):
    """`function` with all of its fusions applied, and those."""
    module = trace(function, *args)
    fusions = find(module, extended)
    apply(module, fusions)
    module.graph.lint()
    module.recompile()
    assert not {site.node for fusion in fusions for site in fusion.products} & set(module.graph.nodes)
    return module, fusions


def fuse_all(function, *args, **how):
    """The fusions of `function`, having checked that it gives the same values with all of them applied."""
    module, fusions = fused(function, *args, **how)
    tolerance = 1e-5 if args[0].dtype == torch.float32 else 4e-2
    torch.testing.assert_close(module(*args), function(*args), rtol=tolerance, atol=tolerance)
    return fusions


def epilogues(function, *args, **how):
    return [fusion.call.problem.epilogue for fusion in fuse_all(function, *args, **how)]
