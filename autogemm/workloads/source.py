"""From a path to text, whatever the compression, encoding and line ends, within limits on size.

A file may be in UTF-8, UTF-16 or Windows-1252, and have up to 1 GiB. A gzip or a pipe may yield 100 times its
size on disk, but at least 128 MiB and at most 1 GiB.
"""

import gzip
import io
import json
import math
import os
import re
import zlib
from pathlib import Path

import charset_normalizer

from autogemm.device.memory import require_memory
from autogemm.errors import InputError

MAX_BYTES = 1 << 30
# Real traces shrink by 10 to 30 times, so a gzip need not be followed to MAX_BYTES to be refused.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 128 << 20

_CHUNK = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


def load(path: Path) -> str:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            if size > MAX_BYTES:
                raise InputError(
                    f"is over the limit of {MAX_BYTES >> 20} MiB; record fewer steps, or split it"
                )
            limit = min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * size))
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            text = _decode(_read(gzip.GzipFile(fileobj=file) if is_gzip else file, limit))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"is a damaged or unfinished gzip ({error}); copy or record it again") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    # Files that were joined end to end have a byte order mark in the middle.
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = _COLOUR.sub("", text)  # saved from a terminal
    return re.sub(r"(?m)^```\w*$", "", text) if text.startswith("```") else text  # pasted from Markdown


def _read(stream: io.BufferedIOBase, limit: int) -> bytearray:
    data = bytearray()
    while chunk := stream.read(_CHUNK):
        data += chunk
        require_memory(len(data))  # for its text
        if len(data) > limit:
            fix = "unpack it to a plain file" if limit < MAX_BYTES else "record fewer steps, or split it"
            raise InputError(f"expands past the limit of {limit >> 20} MiB; if that is meant, {fix}")
    return data


def _decode(data: bytearray) -> str:
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]  # UTF-8, UTF-16 or UTF-32 first
    # The library favours what looks like prose, which a table does not. Given a sample of one character
    # it has nothing to weigh, and takes the first encoding that the whole file is valid in.
    decoded = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError(
            "is not text in UTF-8, UTF-16 or Windows-1252; unpack an archive, or save it as CSV in UTF-8"
        )
    return text
