"""Results go to stdout, and all else to stderr. No text is ever read as markup."""

import contextlib
import csv
import json
import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from autogemm.errors import AutogemmError, InputError

Cell = str | Text


def printable(text: str) -> str:
    """One line with no escape codes, whatever a file name or a bundle held."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def note(message: str) -> None:
    with contextlib.suppress(OSError):  # nobody reads stderr any more, which is no reason to stop
        print(printable(message), file=sys.stderr, flush=True)


def line(message: str = "") -> None:
    print(printable(message))


def table(header: Sequence[str], rows: Iterable[Sequence[Cell]], right: Collection[str] = ()) -> None:
    """Prints rows uncut and unfolded, so that they can be searched and copied. Put the widest column last."""
    styled = [[Text(title, "bold") for title in header], *rows]
    texts = [[printable(str(cell)) for cell in row] for row in styled]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    console = Console()
    for cells, row in zip(styled, texts, strict=True):
        padded = [
            text.rjust(width) if title in right else text.ljust(width)
            for title, text, width in zip(header, row, widths, strict=True)
        ]
        if console.is_terminal:
            styles = (cell.style if isinstance(cell, Text) else "" for cell in cells)
            joined = Text("  ").join(map(Text, padded, styles))
            joined.rstrip()
            console.print(joined, soft_wrap=True)
        else:
            print("  ".join(padded).rstrip())


def as_json(data: Mapping[str, object]) -> None:
    print(json.dumps(data, indent=2))


def as_csv(header: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([_inert(row.get(name)) for name in header] for row in rows)


def _inert(value: object) -> object:
    """A cell that no spreadsheet runs: an apostrophe goes before what starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def save(path: Path, content: bytes) -> None:
    """Writes a user's file. One that is there stays whole until the new one is, and keeps its permissions."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as cause:
        is_misnamed = isinstance(cause, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        kind = InputError if is_misnamed else AutogemmError
        raise kind(f"cannot write {path}: {cause.strerror}") from None


def _replace(target: Path, content: bytes) -> None:
    try:
        os.close(os.open(target, os.O_WRONLY))  # a rename alone would get round write protection
        old = target.stat()
    except FileNotFoundError:
        old = None
    aside = target.with_name(f".autogemm-{secrets.token_hex(8)}.tmp")
    try:
        with open(
            os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666), "wb"
        ) as file:
            if old:
                _copy_access(target, old, aside)
            file.write(content)
        aside.replace(target)
    finally:
        aside.unlink(missing_ok=True)


def _copy_access(source: Path, status: os.stat_result, new: Path) -> None:
    """Gives a new file the owner, group, mode and access list of another. Nobody gains access by it."""
    with contextlib.suppress(OSError):
        os.removexattr(new, "system.posix_acl_access")  # which it may have from its folder
    with contextlib.suppress(OSError):  # only a member may set the group, and only root the owner
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with contextlib.suppress(PermissionError):  # a disk with no modes, such as FAT
        shutil.copystat(source, new)
        if new.stat().st_gid != status.st_gid:
            new.chmod(status.st_mode & 0o707)
