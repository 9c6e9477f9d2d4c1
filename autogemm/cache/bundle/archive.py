"""A bundle as a zip file. Unpacked, it is laid out as a cache, with a manifest and C headers besides."""

import hashlib
import io
import json
import platform
import re
import stat
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from msgspec import ValidationError

from autogemm import cache
from autogemm.cache import binaries, migrations, store
from autogemm.cache.bundle import c_header
from autogemm.cache.bundle.contents import Bundle
from autogemm.cache.races import RACE
from autogemm.cache.schema import KEY, MODEL
from autogemm.device.memory import require_memory
from autogemm.errors import CacheError, InputError
from autogemm.templates import INCLUDE
from autogemm.version import VERSION

MANIFEST = "manifest.json"

MAX_FILES = 100_000
MAX_BYTES = 2_000_000_000  # of all files, unpacked
MAX_FILE_BYTES = 256_000_000
MAX_JSON_BYTES = 32_000_000

_RANGE = re.compile(rf"tables/({MODEL})/{KEY}/{store.NAME}")
_ENTRY = re.compile(rf"binaries/({KEY})\.json")
_CODE = re.compile(rf"binaries/({binaries.FILE})")
_HEADER = re.compile(r"include/autogemm(_kernels)?\.h")
_NAMES = (_RANGE, migrations.OLDER_TABLE, _ENTRY, _CODE, _HEADER, RACE)


def pack(bundle: Bundle) -> bytes:
    """The same bundle always gives the same bytes."""
    files = {
        "include/autogemm.h": (INCLUDE / "autogemm.h").read_bytes(),
        "include/autogemm_kernels.h": c_header.render(bundle).encode(),
        **{f"binaries/{name}": content for name, content in bundle.files.items()},
        **{f"binaries/{key}.json": cache.entry_of(binaries.encode(x)) for key, x in bundle.binaries.items()},
        **{name: cache.entry_of(race) for name, race in bundle.races.items()},
    }
    root = cache.root()
    for model, result in bundle.results:
        files[store.path(model, result.span).relative_to(root).as_posix()] = store.encode(result)
    manifest = {
        "format": cache.FORMAT,
        "autogemm": VERSION,
        "machine": platform.machine(),
        "files": {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)},
    }
    files[MANIFEST] = json.dumps(manifest, indent=1).encode()

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in sorted(files):
            member = zipfile.ZipInfo(name)
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(member, files[name], zipfile.ZIP_DEFLATED, compresslevel=3)
    return packed.getvalue()


def unpack(path: Path) -> Bundle:
    """Reads and checks the whole bundle, and writes nothing. Raises InputError."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is not a file; give the zip file that autogemm export wrote")
        _require_at_most(path.stat().st_size, MAX_BYTES, "it")
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a bundle, or only the start of one; autogemm export writes them")
        with zipfile.ZipFile(path) as archive:
            bundle = _decode(_read_checked(archive))
        bundle.check()
    except OSError as error:
        reason = error.strerror or str(error)
    except MemoryError:
        reason = "it is too large for the memory that is free; free some, or unpack it as a cache"
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        reason = f"it is damaged ({error}); copy it again"
    except (ValidationError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        reason = f"it holds malformed data ({type(error).__name__}: {error}); export it again"
    except (ValueError, CacheError) as error:
        reason = str(error)
    else:
        return bundle
    raise InputError(f"cannot import {path}: {reason[:300]}")


def _read_checked(archive: zipfile.ZipFile) -> dict[str, bytes]:
    members = {member.filename: member for member in archive.infolist()}
    if MANIFEST not in members:
        raise ValueError(f"it has no {MANIFEST}, so it is not a bundle; autogemm export writes them")
    if len(members) < len(archive.infolist()):
        raise ValueError("it holds two files of one name")
    if len(members) > MAX_FILES:
        raise ValueError(f"it holds more than the limit of {MAX_FILES:,} files")
    unpacked = sum(member.file_size for member in members.values())
    _require_at_most(unpacked, MAX_BYTES, "unpacked, it")
    require_memory(unpacked)

    manifest = cache.Entry.parse(_read(archive, members.pop(MANIFEST)), f"its {MANIFEST}").fields
    members = {name: member for name, member in members.items() if not member.is_dir()}
    for name in members:
        if name not in manifest["files"] or not any(p.fullmatch(name) for p in _NAMES):
            raise ValueError(f"{name!r} does not belong in a bundle")
    if missing := set(manifest["files"]) - set(members):
        raise ValueError(f"{min(missing)!r} is missing from it")
    if manifest["machine"] != platform.machine() and any(name.endswith(".so") for name in members):
        raise ValueError(
            f"its libraries are for {manifest['machine']!r}, and this machine is {platform.machine()}; "
            "tune on a machine of this kind"
        )
    files = {name: _read(archive, member) for name, member in members.items()}
    for name, content in files.items():
        if hashlib.sha256(content).hexdigest() != manifest["files"][name]:
            raise ValueError(f"{name} does not match its checksum; export it again")
    return files


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    name, is_encrypted = member.filename, member.flag_bits & 1
    _require_at_most(member.file_size, MAX_JSON_BYTES if name.endswith(".json") else MAX_FILE_BYTES, name)
    # zipfile puts no bound on what the other methods expand to.
    is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if is_encrypted or not is_plain or stat.S_ISLNK(member.external_attr >> 16):
        raise ValueError(f"{name} is a link, or is packed in a way that autogemm never uses")
    with archive.open(member) as file:
        return file.read(member.file_size)


def _require_at_most(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ValueError(f"{what} takes {size / 1e6:,.1f} MB, and the limit is {limit / 1e6:,.1f} MB")


def _decode(files: Mapping[str, bytes]) -> Bundle:
    def entry(name: str) -> cache.Entry:
        return cache.Entry.parse(files[name], f"its {name}")

    results, built, code, races = [], {}, {}, {}
    for name, content in files.items():
        if found := _RANGE.fullmatch(name) or migrations.OLDER_TABLE.fullmatch(name):
            results += [(found[1], each) for each in store.decode(entry(name))]
        elif found := _ENTRY.fullmatch(name):
            built[found[1]] = binaries.decode(found[1], migrations.binary(entry(name)) or {})
        elif found := _CODE.fullmatch(name):
            code[found[1]] = content
        elif RACE.fullmatch(name):
            races[name] = entry(name).fields
    return Bundle(built, code, results=results, races=races)
