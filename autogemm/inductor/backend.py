"""The ways in: `backend="autogemm"` and `options=autogemm.options()`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch._inductor import config, custom_graph_pass, list_mode_options

from autogemm import cache, families, settings
from autogemm.cache import store
from autogemm.errors import InputError
from autogemm.imports import when_imported
from autogemm.inductor import guessing, tuning
from autogemm.inductor.graph import checkpoints
from autogemm.inductor.hooks import support
from autogemm.kernel import digest
from autogemm.log import or_torch
from autogemm.runtime import host, serving
from autogemm.templates import tree_digest
from autogemm.tuning import toolchain
from autogemm.version import VERSION

_SLOT = "post_grad_custom_post_pass"
_DESCENT = "coordinate_descent_tuning"


def options(mode: str | None = None, **inductor_options: Any) -> dict[str, Any]:
    """Options for `torch.compile` that turn autogemm on.

    mode:             one of torch.compile's, which refuses a mode beside options. "max-autotune" adds
                      CUDA graphs.
    inductor_options: your own. A `post_grad_custom_post_pass` of yours runs before ours.
    """
    if mode:
        settings.one_of("mode", mode, list(list_mode_options()))
    theirs = dict(list_mode_options(mode.strip().lower())) if mode else {}
    theirs |= {name.replace("-", "_"): value for name, value in inductor_options.items()}
    if unknown := [name for name in theirs if not _is_option(name)]:
        raise InputError(f"Inductor has no option {unknown[0]!r}; torch._inductor.list_options() has them")
    with config.patch(theirs):
        if support.steps_aside():
            return theirs
        backends = support.backends(f"{config.max_autotune_gemm_backends},{support.BACKEND}")
        if not support.is_autotuning():  # its templates would meet our winner under Inductor's timer
            backends = [name for name in backends if name != "CPP"]
        return theirs | {
            "max_autotune_gemm_backends": ",".join(dict.fromkeys(backends)),
            _DESCENT: False,  # see Pass
            _SLOT: _after(getattr(config, _SLOT), getattr(config, _DESCENT)),
        }


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The backend that Dynamo knows as "autogemm"."""
    from torch._inductor.compile_fx import compile_fx

    patches = _options(mode, **(options or {}))
    if graph.graph.find_nodes(op="call_function", target=torch.nn.functional.cross_entropy):
        from autogemm.inductor import heads

        heads.optimize(graph, patches)
    return compile_fx(graph, example_inputs, config_patches=patches)


def _preview(graph: torch.fx.Graph) -> None:
    has_our_pass = any(isinstance(each, Pass) for each in _listed(getattr(config, _SLOT)))
    if has_our_pass and not (support.steps_aside() or serving.server or settings.batch_invariant()):
        from autogemm.inductor import passes

        passes.build_ahead(graph)


_options = options
callback_handler.register_start_callback(tuning.expect)  # Dynamo takes as long as the worker to start
when_imported("torch._inductor.compile_fx", functools.partial(guessing.install, _preview))


def _is_option(name: str) -> bool:
    section: Any = config
    for part in name.split("."):
        if not hasattr(section, part):
            return False
        section = getattr(section, part)
    return True


def _listed(passes: Any) -> list[Any]:
    return list(passes) if isinstance(passes, list | tuple) else [passes] if passes else []


def _after(theirs: Any, descends: bool) -> Any:
    """The user's passes, then ours. Given options that we made, it keeps only one of ours."""
    listed = _listed(theirs)
    if listed and isinstance(listed[-1], Pass):
        ours = listed.pop()
        listed, descends = [*listed, *ours.before], descends or ours.descends
    if hasattr(custom_graph_pass, "get_custom_graph_passes"):  # this torch takes a list
        return [*listed, Pass((), descends)]
    return Pass(listed, descends)


class Pass(custom_graph_pass.CustomGraphPass):
    """Runs our work on each graph, and puts what that work depends on into Inductor's cache key.

    With coordinate descent on, Inductor turns a one-row GEMM into a reduction before any pass sees it.
    So the options turn it off, and `descends` turns it on again from here, where such a GEMM can be
    raced against the reduction. Inductor restores the options when the graph is compiled.
    """

    def __init__(self, before: Sequence[Callable[[torch.fx.Graph], None]], descends: bool) -> None:
        self.before, self.descends = tuple(before), descends

    def __call__(self, graph: torch.fx.Graph) -> None:
        for theirs in self.before:
            theirs(graph)
        descends = self.descends or getattr(config, _DESCENT)  # vLLM turns it on for some of its graphs
        setattr(config, _DESCENT, descends and not settings.batch_invariant())
        if support.is_listed() and not support.steps_aside():
            from autogemm.inductor import passes
            from autogemm.inductor.hooks import launches, stock

            launches.overlap(graph)
            passes.optimize(graph)
            stock.guard(graph)

    def uuid(self) -> str | None:
        """None, which turns Inductor's cache off, where a pass of the user's has no uuid."""
        theirs = [
            each.uuid() if isinstance(each, custom_graph_pass.CustomGraphPass) else None
            for each in self.before
        ]
        if not all(theirs):
            return None
        source = tree_digest(Path(__file__).parent, "*.py")
        state: list[object] = [
            settings.families(),
            settings.max_m(),
            serving.server and serving.server.captured,
            settings.budget(),
            tuning.hurries(),
            settings.batch_invariant(),
            host.restriction(),
            checkpoints.is_within_one(),
        ]
        with or_torch("read the toolchain and the store"):
            state.append(sorted(families.registry()))
            state.append(toolchain.current())
            if settings.mode() != "tune":  # the graph is then only as good as what the store holds
                held = [*(file for _, file in store.files()), *cache.root().glob("races/*/*.json")]
                state.append(sorted(path.parts[-3:] for path in held))
                state.append(settings.mode() == "record")  # a cached graph would record nothing
        return "autogemm-" + digest(VERSION, source, self.descends, repr(theirs), state)
