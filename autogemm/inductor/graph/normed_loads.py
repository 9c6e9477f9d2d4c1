"""Finds an RMSNorm or a LayerNorm whose only use is as the A of one GEMM, which can apply it as it loads."""

import operator
from dataclasses import replace

from torch.fx import Node

from autogemm.inductor.codegen.lowering import planned_gemm
from autogemm.inductor.graph import norms, sites
from autogemm.inductor.graph.chains import is_view
from autogemm.inductor.graph.fusions import Fusion, mutates
from autogemm.inductor.graph.sites import Site
from autogemm.inductor.values import Lazy, aten, is_static, value
from autogemm.problem.signature import NORMS, numbered

_MOST_ROWS = 16  # every block measures and rewrites every row


def find(site: Site) -> Fusion | None:
    """`site` is a GEMM of the graph, or a call that a fusion has made."""
    a = value(site.a)
    if a.dim() != 2 or not all(map(is_static, a.shape)) or a.shape[0] > _MOST_ROWS or a.shape[1] % 8:
        return None
    if not (norm := norms.match(site.a)) or any(value(x).dtype != a.dtype for x in (norm.x, *norm.factors)):
        return None
    x, factors, eps, _, inner = norm
    is_shared = any(not node.users.keys() <= {*inner, site.node} for node in inner)
    is_shared |= site.a in (operand for name, operand in site.values.items() if name != "a")
    if is_shared or not _is_in_memory(x) or _is_written_between(site.node, inner):
        return None
    signature = replace(site.signature, norm=NORMS[len(factors) - 1], norm_eps=eps)
    values = {**site.values, "a": Lazy(aten.reshape.default, x, tuple(a.shape)), **numbered("norm", factors)}
    fused = replace(site, signature=signature, values=values)
    if (call := fused.call()) is None:
        return None
    return Fusion(fused, call, (site,), site.results, frozenset({*inner, site.node}))


def _is_in_memory(node: Node) -> bool:
    """Otherwise the norm's kernel computes it too, and would have to stay."""
    while is_view(node) or node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node.op != "call_function" or node.target is planned_gemm or node.target in sites.READERS


def _is_written_between(gemm: Node, inner: frozenset[Node]) -> bool:
    """The norm's reads move to the GEMM."""
    node, left = gemm, set(inner)
    while left and not mutates(node):
        node = node.prev
        left.discard(node)
    return bool(left)
