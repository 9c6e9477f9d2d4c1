"""autogemm cache"""

from dataclasses import asdict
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
    """List, prune or clear the cache."""
    if context.invoked_subcommand is None:
        list_sections()


@app.command("list")
def list_sections(as_json: options.Json = False) -> None:
    """Print where the cache is, and what it holds."""
    usage = upkeep.usage()
    if as_json:
        sections = {name: asdict(used) for name, used in usage.items()}
        output.as_json({"path": str(cache.root()), "sections": sections})
        return
    total = upkeep.Usage(sum(u.files for u in usage.values()), sum(u.bytes for u in usage.values()))
    every = usage | {"total": total}
    rows = [(name, f"{u.files:,}", filesize.decimal(u.bytes)) for name, u in every.items()]
    output.line(str(cache.root()))
    output.table(("section", "files", "size"), rows, right=("files", "size"))


@app.command()
def prune(dry_run: DryRun = False) -> None:
    """Delete the kernels that no result needs."""
    _tell(upkeep.prune(dry_run), dry_run)


@app.command()
def clear(dry_run: DryRun = False) -> None:
    """Delete all results, kernels and catalogs."""
    _tell(upkeep.clear(dry_run), dry_run)


def _tell(freed: upkeep.Usage, dry_run: bool) -> None:
    amount = f"{wording.count(freed.files, 'file')} ({filesize.decimal(freed.bytes)})"
    output.line(f"{'Would delete' if dry_run else 'Deleted'} {amount} from {cache.root()}")
