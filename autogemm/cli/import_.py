"""autogemm import"""

import gc
from pathlib import Path
from typing import Annotated

from autogemm import cache, device
from autogemm.cli import output
from autogemm.cli.options import argument, option
from autogemm.report import wording


def import_(
    file: Annotated[Path, argument("FILE", "What autogemm export wrote. It holds code: trust its source.")],
    replace: Annotated[bool, option("--replace", "Prefer the bundle's result to a local one.")] = False,
) -> None:
    """Check a bundle, and merge it into the cache."""
    from autogemm.cache import bundle

    gc.set_threshold(1_000_000)  # a large cache is that many objects, and none is garbage
    contents = bundle.unpack(file)
    merged = bundle.merge(contents, replace)
    fates = {
        "replaced": merged["replaced"],
        "already there": merged["unchanged"],
        "not taken": merged["declined"],
    }
    others = "".join(f", {count:,} {fate}" for fate, count in fates.items() if count)
    output.line(f"{cache.root()}: {wording.count(merged['added'], 'result')} added{others}")
    if merged["declined"]:
        output.note("Where the cache had a result of its own, that stays; --replace takes the bundle's.")
    theirs, ours = {model for model, _ in contents.results}, {gpu.model for gpu in device.gpus()}
    if ours and theirs and not ours & theirs:
        output.note(
            f"None of it will serve here: it is for {', '.join(sorted(theirs))}, "
            f"and this machine has {', '.join(sorted(ours))}."
        )
    for lack in bundle.needs(contents).unmet():
        output.note(
            f"Some of its kernels will not load here: they need {lack}. "
            "Upgrade that, or tune on a machine like this one."
        )
