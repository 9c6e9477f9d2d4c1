"""autogemm tune"""

import importlib.util
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from autogemm import cache, settings
from autogemm import device as devices
from autogemm import families as registry
from autogemm.cache import store
from autogemm.cache.results import Result
from autogemm.cache.series import split
from autogemm.cli import inputs, options, output, progress, tables
from autogemm.cli.options import argument, option
from autogemm.device import Device
from autogemm.errors import AutogemmError, InputError, ToolchainError
from autogemm.problem.span import Span
from autogemm.report import wording
from autogemm.tuning import api
from autogemm.tuning.ray import machines_at
from autogemm.workloads.planning import plan
from autogemm.workloads.reading import Workload

DEFAULT_SHAPE = "4096x4096x4096"
_BUDGET_MARGIN_SECONDS = 1.5  # a session starts nothing new in the last moments of its budget


def tune(
    context: typer.Context,
    what: Annotated[
        list[str] | None,
        argument(
            "MxNxK|FILE",
            f"Shapes, a model (config, folder or Hub id), a trace or a table. Default: {DEFAULT_SHAPE}.",
        ),
    ] = None,
    dtype: options.Dtype = None,
    out_dtype: Annotated[str | None, option("--out-dtype TYPE", "Default: what torch gives.")] = None,
    layout: options.Layout = None,
    batch: Annotated[int | None, option("--batch B", "Matrices in a batch, or groups of grouped_mm.")] = None,
    op: Annotated[
        str | None, option("--op OP", "matmul (default), gated_linear, scaled_mm or grouped_mm.")
    ] = None,
    epilogue: Annotated[str | None, option("--epilogue STEPS", "What to fuse, such as bias,gelu.")] = None,
    scaling: Annotated[
        str | None,
        option("--scaling KIND", "tensor (default), row, block, mxfp8, mxfp4, nvfp4 or nvfp4_global."),
    ] = None,
    fast_accum: Annotated[bool | None, option("--fast-accum", "For fp8: torch's use_fast_accum.")] = None,
    weights: options.Weights = None,
    group_size: options.GroupSize = None,
    activations: options.Activations = None,
    tokens: options.Tokens = None,
    tp: options.Tp = None,
    effort: Annotated[str | None, option("--effort LEVEL", "quick, default or full.")] = None,
    budget: Annotated[
        float | None, option("--budget SECONDS", "Stop after this long; the next run resumes.")
    ] = None,
    families: options.Families = None,
    arch: options.Arch = None,
    compile_only: Annotated[bool, option("--compile-only", "Build the kernels, and time nothing.")] = False,
    require_gpu: Annotated[bool, option("--require-gpu", "Fail where there is no GPU.")] = False,
    ray: options.Ray = None,
    vllm: Annotated[
        bool, option("--vllm", "Start vLLM once on MODEL, with the engine's options after --, and tune that.")
    ] = False,
    dry_run: Annotated[bool, option("--dry-run", "Only list the problems.")] = False,
    as_json: options.Json = False,
) -> None:
    """Find the fastest verified kernel for each problem.

    Shapes are tuned at their exact M. A model is a config.json, a folder or a Hub id. A file may also be a
    PyTorch profiler trace, a TunableOp file, a list of CUTLASS's or a table; docs/reference.md has a table's
    columns and the fields of --json. With --dry-run, the JSON has `problems`, each with its `count`, and
    `skipped`.

    The flags that describe a problem apply to every shape, and to what a file leaves unsaid. fp8 implies
    scaled_mm. --scaling implies scaled_mm too, in e4m3 or, for fp4, in e2m1. --weights leaves a model's head
    and routers as they are.

    The effort `quick` builds no CUTLASS kernel unless that is the only family, `default` builds its
    best-ranked, and `full` searches widely. On Hopper, `default` keeps to the sorts that have beaten our own
    kernels. A wider search extends the stored one. With no GPU, the best-ranked kernels are only built.

    In the output, "vs torch" is torch's time over the winner's, or `same` within the noise. GB/s counts each
    matrix once. A candidate can fail by these causes:

    \b
    compile      did not build, though a trivial kernel did
    unsupported  declined these sizes or strides
    launch       could not be loaded or launched
    wrong        gave a wrong result, or wrote outside its output
    crash, hang  took down the worker, which was replaced
    resources    ran out of memory or disk, and is tried again next time
    """
    # Before any file is read, and in a dry run too.
    settings.check()
    registry.select(families)
    effort = None if effort is None else settings.one_of("--effort", effort, settings.EFFORTS)
    if budget is not None and not budget > 0:
        raise InputError(f"--budget must be a positive number of seconds, not {budget:g}")
    arch = None if arch is None else devices.parse_arch(arch)
    if vllm:
        _for_vllm(what or [], context.params | {"effort": effort})
        return

    started = time.monotonic()
    given = inputs.read(what or [DEFAULT_SHAPE], tokens, tp, context.params)  # --dtype, --op and the like
    if dry_run:
        _list(given, as_json)
        return

    with machines_at(ray, arch, times=not compile_only) as where:
        tables.announce(where.nodes)
        targets = where.targets(arch)
        absence = _absence(targets[0], arch, ray) if targets[0].index is None else ""
        if absence and require_gpu:
            raise ToolchainError(f"{absence}, and --require-gpu asks for one; see autogemm env")
        work = _plan_each(given, targets)
        if absence:
            instead = f"Compiling the best-ranked kernels for {targets[0].arch}."
            output.note(f"Nothing is measured: {absence}. {instead}")
        left = None if budget is None else max(budget - (time.monotonic() - started), 1e-3)
        with progress.observer(where.nodes) as observer:
            by_model = api.run_each(
                work,
                where,
                effort=effort,
                budget=left,
                families=families,
                compile_only=compile_only,
                observer=observer,
            )
        out_of_time = budget is not None and time.monotonic() - started > budget - _BUDGET_MARGIN_SECONDS
    only_built = compile_only or bool(absence)
    results, found = split(result for each in by_model.values() for result in each)
    spans = [(gpu, span) for gpu, each in work.items() for span in each if not (span.exact or only_built)]
    unfinished = [span for gpu, span in spans if store.lacking(span, store.ranges(gpu.model, span), bool)]
    if as_json:
        listed = [result.to_json() for result in results]
        output.as_json({"results": listed, **tables.as_json(found, where.nodes)})
    else:
        for index, (device, each) in enumerate(by_model.items()):
            own, _ = split(each)
            if index and own:
                output.line()
            _print(own, device, only_built, out_of_time)
        tables.ranges(found)
        tables.nodes(where.nodes)
    if out_of_time:
        done = sum(bool(result.ranking) for result in results) + len(spans) - len(unfinished)
        output.note(
            f"The budget is spent, with {done:,} of {wording.count(len(results) + len(spans), 'problem')} "
            f"{'built' if only_built else 'measured'}. The same command takes up what is left."
        )
        return
    _require_success(results, only_built)
    if unfinished:
        raise AutogemmError(f"could not measure all of {unfinished[0]}; AUTOGEMM_LOG_LEVEL=debug shows why")


def _for_vllm(arguments: Sequence[str], flags: Mapping[str, Any]) -> None:
    from autogemm.integrations.vllm import ahead

    given = {name: x for name, x in flags.items() if x is not None and x is not False}
    if others := sorted(given.keys() - {"what", "vllm", "effort", "families"}):
        flag = others[0].removeprefix("as_").replace("_", "-")
        raise InputError(f"--{flag} does not go with --vllm; vLLM's own options follow --")
    if not arguments or arguments[0].startswith("-"):
        raise InputError("--vllm needs a model, as in: autogemm tune MODEL --vllm -- --max-model-len 4096")
    if not importlib.util.find_spec("vllm"):
        raise ToolchainError("--vllm needs vLLM; install it beside autogemm")
    ahead.tune(arguments, {f"AUTOGEMM_{x.upper()}": given[x] for x in ("effort", "families") if x in given})
    output.line(
        f"{cache.root()} has all that this start of vLLM tunes; autogemm export makes a bundle of it."
    )


def _list(given: Workload, as_json: bool) -> None:
    counts = given.counts.items()
    if as_json:
        problems = [{**problem.to_json(), "count": count} for problem, count in counts]
        problems += [
            {**span.at(span.last).to_json(), "count": 1, "varies": span.varies, "first": span.first}
            for span in given.spans
        ]
        output.as_json({"problems": problems, "skipped": given.skipped})
    else:
        rows = [(f"{count:,}", str(problem)) for problem, count in counts]
        rows += [("", str(span)) for span in given.spans]
        output.table(("count", "problem"), rows, right=("count",))


def _absence(device: Device, arch: str | None, ray: str | None) -> str:
    if ray is not None:
        return f"the Ray cluster has no {arch or 'NVIDIA'} GPU that can be used"
    return f"no {device.arch if devices.gpus() else 'NVIDIA'} GPU was found"


def _plan_each(given: Workload, targets: Sequence[Device]) -> dict[Device, list[Span]]:
    """A model of GPU that cannot run the problems is passed over, if another can."""
    plans, refusals = {}, []
    for device in targets:
        try:
            plans[device] = _plan(given, device)
        except InputError as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    for refusal in refusals:
        output.note(f"Skipped: {refusal}")
    return plans


def _plan(given: Workload, device: Device) -> list[Span]:
    """Shapes first, at their exact M. Then the files' problems, the costliest first."""
    counts, refused = {}, Counter[str]()
    for problem, count in given.counts.items():
        try:
            api.require_support(problem, device)
            counts[problem] = count
        except InputError as error:
            if problem in given.shapes:
                raise
            refused[str(error)] += 1
    if refused and not counts:
        raise InputError(next(iter(refused)))
    for reason, count in refused.items():
        output.note(f"Skipped {wording.count(count, 'problem')}: {reason}")
    planned = plan(counts, given.exact, device)
    exact = [span for span in planned if span.exact]
    if shared := [span for span in planned if not span.exact]:
        left = f"{wording.count(len(exact), 'problem')} and {wording.count(len(shared), 'table')}"
        output.note(f"Problems that differ only in M share a table, which leaves {left}.")
    every = dict.fromkeys([*map(Span.exactly, given.shapes), *exact, *given.spans, *shared])
    return [span.in_mode() for span in every]


def _print(results: Sequence[Result], device: Device, only_built: bool, out_of_time: bool) -> None:
    reached = [result for result in results if result.ranking or not out_of_time]
    if reached:
        output.line(device.arch if device.index is None else f"{device.name} ({device.arch})")
        (tables.built if only_built else tables.measured)(reached)
    tables.failures(results)


def _require_success(results: Sequence[Result], only_built: bool) -> None:
    trials = [trial for result in results for trial in result.trials]
    errors = [t.failure for t in trials if t.failure and t.failure.cause in ("compile", "resources")]
    if errors and len(errors) == len(trials):
        raise ToolchainError(
            f"no kernel could be built; see autogemm env. The first said: {errors[0].detail}"
        )
    if not (undone := [result for result in results if not result.ranking]):
        return
    first = f"{undone[0].problem}" + (f" and {len(undone) - 1:,} more" if undone[1:] else "")
    if not only_built:
        raise AutogemmError(f"could not measure {first}; AUTOGEMM_LOG_LEVEL=debug shows every step")
    if any(result.failures for result in undone):
        raise AutogemmError(f"no kernel could be built for {first}; AUTOGEMM_LOG_LEVEL=debug shows why")
    if len(undone) == len(results):
        raise AutogemmError(f"no chosen family has a kernel for {first}; see autogemm kernels")
