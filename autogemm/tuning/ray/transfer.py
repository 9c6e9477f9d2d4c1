"""Binaries on their way from one cache to another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any

from autogemm.cache import binaries
from autogemm.cache.binaries import Binary
from autogemm.cache.bundle.contents import Bundle
from autogemm.cache.bundle.requirements import library_needs


@dataclass(frozen=True)
class PackedBinaries:
    entries: Mapping[str, Mapping[str, Any]]  # by key, as the cache has them
    files: Mapping[str, bytes]  # by name
    sources: Mapping[str, str]  # of those files; one that came in a bundle has none

    @classmethod
    def of(cls, sent: Iterable[Binary]) -> PackedBinaries:
        entries, files, sources = {}, {}, {}
        for binary in sent:
            entries[binary.key] = asdict(binary)
            if binary.file not in files:
                files[binary.file] = binary.path.read_bytes()
                with contextlib.suppress(FileNotFoundError):
                    sources[binary.file] = binary.source_path.read_text()
        return cls(entries, files, sources)

    def checked(self) -> dict[str, Binary]:
        """The binaries by key, checked as a bundle is. Raises ValueError, with the reason."""
        found = {key: binaries.decode(key, entry) for key, entry in self.entries.items()}
        Bundle((), found, self.files, {}).check()
        for lack in library_needs(self.files.values()).unmet():
            raise ValueError(f"they need {lack}")
        return found

    def install(self, binary: Binary) -> None:
        """Stores the file of one of `checked`. A cache that both sides share has it already."""
        if not binaries.is_whole(binary.path):
            source = self.sources.get(binary.file, "")
            binaries.add_file(self.files[binary.file], PurePath(binary.file).suffix, source)
