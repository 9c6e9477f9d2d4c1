"""Bundles: the tuned choices and their winning binaries, in one file that another machine can import."""

from autogemm.cache.bundle.archive import pack, unpack
from autogemm.cache.bundle.contents import Bundle, collect, merge
from autogemm.cache.bundle.requirements import needs, require_loadable, unmet

__all__ = ["Bundle", "collect", "merge", "needs", "pack", "require_loadable", "unmet", "unpack"]
