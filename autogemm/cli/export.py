"""autogemm export"""

import gc
from pathlib import Path
from typing import Annotated

from autogemm import cache
from autogemm.cache import locks
from autogemm.cache.series import split
from autogemm.cli import output
from autogemm.cli.options import argument
from autogemm.errors import AutogemmError
from autogemm.report import wording


def export(file: Annotated[Path, argument("FILE", "The zip file to write.")]) -> None:
    """Write the results and winning binaries to a bundle."""
    from autogemm.cache import bundle

    gc.set_threshold(1_000_000)  # a large cache is that many objects, and none is garbage
    with locks.adding():
        contents, left_out = bundle.collect()
    for result in left_out:
        cause = "its binary is lost" if result.measured else "its search was not finished"
        output.note(f"Left out {result.problem} on {result.gpu}: {cause}; autogemm tune mends that.")
    if not contents.results:
        raise AutogemmError(f"{cache.root()} holds no measured result; run autogemm tune on a GPU first")
    exact, tables = split(result for _, result in contents.results)
    held = wording.count(len(exact), "result") + (
        f", {wording.count(len(tables), 'table')}" if tables else ""
    )
    packed = bundle.pack(contents)
    output.save(file, packed)
    output.line(
        f"Wrote {file} ({wording.size(len(packed))}): {held} and "
        f"{wording.count(len(contents.binaries), 'kernel')}, "
        f"for {', '.join(sorted({result.gpu for _, result in contents.results}))}"
    )
    if needs := str(bundle.needs(contents)):
        output.line(f"Its kernels need {needs}.")
