"""The command line: its verbs, and all terminal output. Each start imports every verb, but never torch."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from autogemm.cli import bundles, cache, check_upgrade, env, kernels, output, report, show, tune
from autogemm.errors import AutogemmError, InputError
from autogemm.version import VERSION

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

# click's UsageError, which later releases of typer carry a copy of.
_UsageError: type[typer.BadParameter] = typer.BadParameter.__base__  # type: ignore[assignment]

app = typer.Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command()(tune.tune)
app.command()(show.show)
app.command()(report.report)
app.command()(bundles.export)
app.command("import")(bundles.import_)
app.command()(kernels.kernels)
app.add_typer(cache.app, name="cache")
app.command()(env.env)
app.command("check-upgrade")(check_upgrade.check_upgrade)


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Generate, verify and time GEMM kernels, and keep the fastest for each shape."""
    if version:
        print(f"autogemm {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(BAD_INPUT)


def main(args: Sequence[str] | None = None) -> int:
    """Runs a command, and gives its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # whatever the terminal's encoding
    gc.set_threshold(100_000)  # reading a large cache, the collector would take half of the time
    try:
        status = typer.main.get_command(app).main(args, prog_name="autogemm", standalone_mode=False)
        sys.stdout.flush()
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "autogemm"
        return _failed(f"{error.format_message().rstrip('.')} (see {command} --help)", BAD_INPUT)
    except AutogemmError as error:
        return _failed(error, BAD_INPUT if isinstance(error, InputError) else FAILED)
    except MemoryError:
        return _failed("out of memory; give smaller files, or allow this process more memory")
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except OSError as error:
        _abandon_stdout()
        return FAILED if isinstance(error, BrokenPipeError) else _failed(error)
    return int(status or 0)


def _failed(cause: object, status: int = FAILED) -> int:
    output.note(f"autogemm: error: {cause}")
    return status


def _abandon_stdout() -> None:
    """If it is what failed, Python would try it again on its way out, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
