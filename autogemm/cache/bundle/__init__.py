"""Bundles: the tuned choices and their winning binaries, in one file that another machine can import."""

from autogemm.cache.bundle.archive import pack, unpack
from autogemm.cache.bundle.contents import Bundle
from autogemm.cache.bundle.requirements import Needs, needs
from autogemm.cache.bundle.transfer import collect, merge

__all__ = ["Bundle", "Needs", "collect", "merge", "needs", "pack", "unpack"]
