"""autogemm check-upgrade"""

import os
from pathlib import Path
from typing import Annotated

import typer

from autogemm.cli import options, output, tables
from autogemm.cli.options import argument, option
from autogemm.errors import InputError

_VERSION = "A checkout, git+URL@TAG, a wheel, a version to download, a snapshot, or 'installed'."


def check_upgrade(
    old: Annotated[str, argument("OLD", _VERSION)],
    new: Annotated[str, argument("NEW", "The same, for the version to move to.")],
    arch: options.Arch = None,
    no_compile: Annotated[bool, option("--no-compile", "Stop after the catalog, in seconds.")] = False,
    threshold: Annotated[
        float | None, option("--threshold PERCENT", "The least slowdown that is a regression. Default: 3.")
    ] = None,
    ray: options.Ray = None,
    as_json: options.Json = False,
    junit: Annotated[Path | None, option("--junit FILE", "Write JUnit XML too.")] = None,
    markdown: Annotated[Path | None, option("--markdown FILE", "Write Markdown too.")] = None,
    save_snapshot: Annotated[
        Path | None, option("--save-snapshot FILE", "Keep what was learned of NEW, as a later check's OLD.")
    ] = None,
) -> None:
    """Find what a move from one version of CUTLASS to another breaks or slows down.

    It exits with 1 for a regression or a check that could not finish, and with 2 for unusable input.

    The JSON has `ok`, `old`, `new`, `arch`, `stages` (each with `stage`, `status` and `summary`) and
    `findings` (each with `stage`, `kind`, `regression`, `message` and `kernels`). These are the kinds:

    \b
    Stage      Regressions                 Notes
    generator  import, enumerate, emit
    catalog    lost                        added, removed, renamed
    build      compile, spills, warning,   registers, shared_memory,
               empty                       toolchain, baseline, withdrawn
    run        wrong, failure, slower,     faster, noisy, baseline
               empty

    A kernel is `withdrawn` if the search knows NEW to refuse it. A slowdown must show in two races. Where the
    noise passes 25%, only a change of four times the noise counts, and the other kernels are `noisy`. On a
    cluster with several models of GPU, the report is on its snapshot's model, or else the most numerous.
    """
    from autogemm.upgrade import check  # only here, since it is slow to import

    files = (junit, markdown, save_snapshot)
    for path in filter(None, files):
        _require_folder(path)
    threshold = check.THRESHOLD_PERCENT if threshold is None else threshold
    report = check.check_upgrade(
        old,
        new,
        arch=arch,
        compile=not no_compile,
        threshold=threshold,
        ray=ray,
        progress=output.note,
        joined=tables.announce,
    )
    if as_json:
        output.as_json({**report.to_json(), **tables.as_json(cluster=report.nodes)})
    else:
        for line in str(report).splitlines():
            output.line(line)
        tables.nodes(report.nodes)
    texts = (report.to_junit, report.to_markdown, report.to_snapshot)
    for file, text in zip(files, texts, strict=True):
        if file:
            output.save(file, text().encode())
    if not report.ok:
        raise typer.Exit(1)


def _require_folder(path: Path) -> None:
    """Asked first, so that minutes of work are not lost to a misspelt path."""
    if os.path.isdir(path) or not os.path.isdir(path.absolute().parent):
        cause = "it is a folder" if os.path.isdir(path) else "its folder does not exist"
        raise InputError(f"cannot write {path}: {cause}")
