"""autogemm cache"""

from typing import Annotated

import typer
from rich import filesize

from autogemm import cache
from autogemm.cache import upkeep
from autogemm.cli import options, output
from autogemm.report import wording

DryRun = Annotated[bool, options.option("--dry-run", "Only say how much would be deleted.")]

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _start(context: typer.Context) -> None:
    """List, prune or clear the cache.

    prune keeps every result, with each finalist that beat torch, and also deletes what killed processes left.
    prune and clear delete only files that autogemm names, follow no symlink, and refuse while a tune is using
    the cache.
    """
    if context.invoked_subcommand is None:
        list_sections()


@app.command("list")
def list_sections(as_json: options.Json = False) -> None:
    """Print where the cache is, and what it holds."""
    sizes = {section: upkeep.sizes(upkeep.files(section)) for section in upkeep.SECTIONS}
    if as_json:
        sections = {name: {"files": len(each), "bytes": sum(each)} for name, each in sizes.items()}
        output.as_json({"path": str(cache.root()), "sections": sections})
        return
    sizes["total"] = [size for each in sizes.values() for size in each]
    rows = [(name, f"{len(each):,}", filesize.decimal(sum(each))) for name, each in sizes.items()]
    output.line(str(cache.root()))
    output.table(("section", "files", "size"), rows, right=("files", "size"))


@app.command()
def prune(dry_run: DryRun = False) -> None:
    """Delete the kernels that no result needs."""
    _tell(upkeep.delete(upkeep.unneeded, dry_run), dry_run)


@app.command()
def clear(dry_run: DryRun = False) -> None:
    """Delete all results, kernels and catalogs."""
    _tell(upkeep.delete(upkeep.files, dry_run), dry_run)


def _tell(freed: list[int], dry_run: bool) -> None:
    amount = f"{wording.count(len(freed), 'file')} ({filesize.decimal(sum(freed))})"
    output.line(f"{'Would delete' if dry_run else 'Deleted'} {amount} from {cache.root()}")
