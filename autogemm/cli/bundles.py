"""autogemm export, and autogemm import"""

import gc
from pathlib import Path
from typing import Annotated

from rich import filesize

from autogemm import cache, device
from autogemm.cache import bundle, locks
from autogemm.cache.series import split
from autogemm.cli import output
from autogemm.cli.options import argument, option
from autogemm.errors import AutogemmError
from autogemm.report import wording


def export(file: Annotated[Path, argument("FILE", "The zip file to write.")]) -> None:
    """Write the results and winning binaries to a bundle.

    Runners-up stay behind, so where a winner declines a call, torch runs it. A result that is unfinished, or
    whose binary is lost, is named and left out. The same results give the same bytes.
    """
    gc.set_threshold(1_000_000)  # a large cache is that many objects, and none is garbage
    with locks.adding():
        contents, left_out = bundle.collect()
    for result in left_out:
        cause = "its binary is lost" if result.measured else "its search was not finished"
        output.note(f"Left out {result.problem} on {result.gpu}: {cause}; autogemm tune mends that.")
    if not contents.results:
        raise AutogemmError(f"{cache.root()} holds no measured result; run autogemm tune on a GPU first")
    exact, tables = split(result for _, result in contents.results)
    held = wording.count(len(exact), "result")
    held += f", {wording.count(len(tables), 'table')}" if tables else ""
    packed = bundle.pack(contents)
    output.save(file, packed)
    output.line(
        f"Wrote {file} ({filesize.decimal(len(packed))}): {held} and "
        f"{wording.count(len(contents.binaries), 'kernel')}, "
        f"for {', '.join(sorted({result.gpu for _, result in contents.results}))}"
    )
    if needs := ", ".join(need for need, _ in bundle.needs(contents)):
        output.line(f"Its kernels need {needs}.")


def import_(
    file: Annotated[Path, argument("FILE", "What autogemm export wrote. It holds code: trust its source.")],
    replace: Annotated[bool, option("--replace", "Prefer the bundle's result to a local one.")] = False,
) -> None:
    """Check a bundle, and merge it into the cache.

    Nothing changes if the bundle is damaged, has a later format, is for another kind of CPU, or holds a link
    or a path outside its layout. Nor if it holds more than 100,000 files or 2 GB, a file over 256 MB or a
    JSON file over 32 MB.

    It warns, and still imports, if this machine has another GPU, or lacks the driver or C library that the
    kernels need. A result for exact sizes that --replace displaces is kept as an earlier one; a table's range
    is not.
    """
    gc.set_threshold(1_000_000)  # a large cache is that many objects, and none is garbage
    contents = bundle.unpack(file)
    merged = bundle.merge(contents, replace)
    others = "".join(f", {merged[x]:,} {x}" for x in ("replaced", "already there", "not taken") if merged[x])
    output.line(f"{cache.root()}: {wording.count(merged['added'], 'result')} added{others}")
    if merged["not taken"]:
        output.note("Where the cache had a result of its own, that stays; --replace takes the bundle's.")
    theirs, ours = {model for model, _ in contents.results}, {gpu.model for gpu in device.gpus()}
    if ours and theirs and not ours & theirs:
        output.note(
            f"None of it will serve here: it is for {', '.join(sorted(theirs))}, "
            f"and this machine has {', '.join(sorted(ours))}."
        )
    for lack in bundle.unmet(contents):
        output.note(
            f"Some of its kernels will not load here: they need {lack}. "
            "Upgrade that, or tune on a machine like this one."
        )
