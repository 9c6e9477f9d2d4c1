"""Which graphs go into Inductor's caches, where Dynamo is not the caller, as in vLLM."""

import pytest
import torch
from compiling import K, M, N, tensors
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import autogemm
from autogemm.inductor import caching
from autogemm.inductor.hooks import stock

pytest_plugins = ["compile_fixtures"]


@pytest.mark.usefixtures("fresh_compiler")
def test_only_the_compile_that_lacks_our_work_is_left_uncached(monkeypatch, tmp_path):
    def hits():
        counters.clear()
        operands = tensors((M, K), (K, N))
        graph = make_fx(lambda a, b: (a @ b,))(*operands)
        torch._inductor.standalone_compile(
            graph, operands, dynamic_shapes="from_example_inputs", options={"config_patches": options}
        )
        return counters["inductor"]["fxgraph_cache_hit"]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    options, heard = autogemm.options(fx_graph_cache=True), []
    monkeypatch.setattr(caching, "listeners", {lambda: heard.append(True)})
    with monkeypatch.context() as broken:
        broken.setattr(stock, "guard", lambda _: caching.leave_uncached())
        assert [hits(), hits()] == [0, 0]
    caching.leave_uncached()  # as a graph's first call does, outside any compile
    assert [hits(), hits()] == [0, 1] and len(heard) == 2


@pytest.mark.usefixtures("fresh_compiler")
def test_a_cached_graph_serves_no_weight_of_another_format(monkeypatch, tmp_path):
    """These two have parts of the same shapes, and headers of the same length."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, plain = (each.bfloat16() for each in tensors((4, 128), (64, 128)))
    with (
        torch._inductor.config.patch(fx_graph_cache=True),
        torch._functorch.config.patch(enable_autograd_cache=True),
    ):
        for weight in (autogemm.quantize(plain, name).packed for name in ("int8", "e4m3")):
            torch.compiler.reset()
            assert torch.equal(torch.compile(lambda x, w: x @ w.T)(x, weight), x @ weight.T)
