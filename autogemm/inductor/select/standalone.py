"""Compiles a few operations with Inductor in the middle of another compile, so that they can be timed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from autogemm.inductor.values import OVERLAPS

_PLAIN = {
    "triton.cudagraphs": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_gemm_backends": "ATEN",
}


def compiled(
    function: Callable[..., Any], examples: Sequence[Tensor], overlaps: bool = False
) -> Callable[[Sequence[Tensor]], Any]:
    """For tensors laid out just as `examples`. Its own ShapeEnv keeps guards off the user's graph.

    A GraphModule is lowered as it is, and so may hold calls of ours.
    """
    shapes = ShapeEnv()
    fake_mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    fakes = [fake_mode.from_tensor(tensor, static_shapes=True) for tensor in examples]

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        result = function(*tensors)
        return (result,) if isinstance(result, Tensor) else tuple(result)

    settings = {**_PLAIN, "triton.enable_pdl": overlaps}
    with tracing(TracingContext(fake_mode)), V.set_fake_mode(fake_mode), config.patch(settings):
        if isinstance(module := function, GraphModule):
            FakeTensorProp(module, fake_mode).propagate_dont_convert_inputs(*fakes)
        else:
            with fake_mode:
                module = make_fx(flat, select_decomp_table())(*fakes)
        view_to_reshape(module)
        module.graph.output_node().meta[OVERLAPS] = overlaps
        lowering = GraphLowering(module, example_inputs=fakes, shape_env=shapes, is_inference=True)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*fakes)
            call = lowering.compile_to_module().call
    return lambda tensors: call(list(tensors))
