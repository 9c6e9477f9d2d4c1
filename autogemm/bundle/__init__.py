"""Bundles: the tuned choices and their winning binaries, in one file that another machine can import."""

from autogemm.bundle.archive import pack, unpack
from autogemm.bundle.contents import Bundle
from autogemm.bundle.requirements import Needs, needs
from autogemm.bundle.transfer import Merged, collect, merge

__all__ = ["Bundle", "Merged", "Needs", "collect", "merge", "needs", "pack", "unpack"]
