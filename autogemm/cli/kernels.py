"""autogemm kernels"""

from collections import Counter, defaultdict

from autogemm import device as devices
from autogemm import families as registry
from autogemm.cache import locks
from autogemm.cli import options, output
from autogemm.errors import ToolchainError
from autogemm.kernel import Kernel
from autogemm.problem import Problem
from autogemm.report import wording

_NOMINAL_SHAPES = ((4096, 4096, 4096), (16, 4096, 4096))  # some kernels are offered only for few rows


def kernels(
    arch: options.Arch = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    families: options.Families = None,
    as_json: options.Json = False,
) -> None:
    """List the kernels that each family can generate. Nothing is compiled.

    These are the kernels that are legal for 4096x4096x4096 or 16x4096x4096. The JSON has `kernels`, each with
    `family`, `kernel` and `config`. What a config holds is up to its family, and may change.
    """
    device = devices.target(arch)
    problems = [Problem(*shape, dtype=dtype or "bf16", layout=layout or "rcr") for shape in _NOMINAL_SHAPES]
    chosen = registry.select(families, device.kind)
    found: dict[Kernel, set[int]] = defaultdict(set)  # each with its splits of K
    missing = {}
    with locks.adding():
        for name, family in chosen.items():
            try:
                for candidate in (c for problem in problems for c in family.offers(problem, device)):
                    found[candidate.kernel].add(candidate.knobs.splits)
            except ToolchainError as error:
                missing[name] = error
    if missing and len(missing) == len(chosen):
        raise next(iter(missing.values()))
    for name, reason in missing.items():
        output.note(f"The {name} family is left out: {reason}")

    if as_json:
        listed = [{"family": k.family, "kernel": k.name, "config": dict(k.config)} for k in found]
        output.as_json({"kernels": listed})
        return
    if found:
        rows = [
            (kernel.family, kernel.name, " ".join(str(count or "stream-k") for count in sorted(splits)))
            for kernel, splits in found.items()
        ]
        output.table(("family", "kernel", "splits of K"), rows)
    counts = Counter(kernel.family for kernel in found)
    summary = f"{wording.count(len(found), 'kernel')} for {problems[0].dtype} {problems[0].layout}"
    shares = "".join(f", {counts[name]:,} from {name}" for name in chosen)
    output.note(f"{summary} on {device.arch}{shares}")
