"""All that is kept on disk: binaries, tables and races, and the bundles that carry them elsewhere."""

from autogemm.cache.files import (
    FORMAT,
    entry_of,
    read_entry,
    read_versioned,
    report_damage,
    require_private,
    root,
    scratch,
    version,
    write_bytes,
    write_entry,
    writing,
)

__all__ = [
    "FORMAT",
    "entry_of",
    "read_entry",
    "read_versioned",
    "report_damage",
    "require_private",
    "root",
    "scratch",
    "version",
    "write_bytes",
    "write_entry",
    "writing",
]
