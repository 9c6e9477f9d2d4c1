"""Reads git+URL@TAG, and has git fetch that one commit. It never prompts, and never shows a secret.

The URL starts with https://, http://, ssh://, git:// or file://, and a branch or all 40 digits of a commit
may stand for the tag. A USER:PASSWORD@ or TOKEN@ in an http URL replaces git's credential helpers. A host
that is silent for 30 s, or a fetch of over ten minutes, fails and leaves no copy. The copy is kept in the
cache's checkouts/; to follow a tag that has moved, delete its folder. Only the mode `tune` fetches for
AUTOGEMM_CUTLASS_DIR, and each node of a Ray cluster reads its own setting.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from autogemm.compiler.diagnostics import was_starved
from autogemm.compiler.processes import execute
from autogemm.errors import ToolchainError

_SPELLING = re.compile(
    r"git\+(?:file://|(?P<scheme>https?|ssh|git)://(?:(?P<login>.+)@)?"
    r"(?P<host>(?:\w[\w.-]*|\[[\w:]+\])(?::\d+)?))"
    r"(?P<path>/[^?#]+)@(?P<ref>\w[\w./+-]*)"
)
_ANSWER_SECONDS = 30  # git itself waits minutes for a host behind a firewall
_FETCH_SECONDS = 600
_REMARKS = ("warning:", "hint:", "remote:", "from ", "* ")  # what git prints on its way to a cause

_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS": "false",
    "GCM_INTERACTIVE": "never",
}
# A git hook is given these. They would turn our commands on the user's own repository.
_OF_ANOTHER_REPOSITORY = (
    *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_QUARANTINE_PATH"),
)
_CONFIG = (
    *("core.sparseCheckout=true", "core.sparseCheckoutCone=false"),
    *("core.autocrlf=false", "core.eol=lf"),  # a commit has the same digest on every machine
    *("gc.auto=0", "maintenance.auto=false"),
)
_CREDENTIAL_HELPER = r"""!printf 'username=%s\npassword=%s\n' "$URL_USER" "$URL_PASSWORD"; :"""


def is_url(text: str) -> bool:
    """Even a misspelt one, which no error may quote as if it were a path."""
    return text.startswith("git+") or "://" in text


@dataclass(frozen=True)
class Repository:
    server: str  # such as "https://github.com"
    path: str
    ref: str  # a tag, a branch or a commit
    login: str = field(default="", repr=False)  # USER:PASSWORD or TOKEN, which `server` leaves out

    @classmethod
    def parse(cls, text: str) -> Repository:
        found = _SPELLING.fullmatch(text) if unquote(text).isprintable() else None
        if not found:
            raise ToolchainError(
                "a repository is written git+URL@TAG, over https, http, ssh, git or file, "
                "as in git+https://github.com/NVIDIA/cutlass@v4.7.0"
            )
        scheme, login, host, path, ref = found.groups("")
        if scheme == "ssh" and login:  # an account, such as git. ssh takes no password from a URL.
            login, host = "", f"{login.partition(':')[0]}@{host}"
        return cls(f"{scheme or 'file'}://{host}", path, ref, login)

    def __str__(self) -> str:
        return f"git+{self.server}{self.path}@{self.ref}"

    def fetch(self, paths: Iterable[str], folder: Path) -> str:
        """Writes those of `paths` that exist into a new folder, and gives the commit's hash.

        A server that can filter sends no other file: they are most of CUTLASS.
        """
        if not shutil.which("git"):
            raise ToolchainError(f"git is needed to fetch {self}; install it, or give a checkout")
        folder.mkdir(0o755)
        (folder / ".git/info").mkdir(parents=True)
        (folder / ".git/info/sparse-checkout").write_text("".join(f"/{path}\n" for path in paths))
        self._git(folder, "init", "--quiet", "--template=")
        self._git(folder, "remote", "add", "origin", self.server + self.path)
        self._git(folder, "ls-remote", "origin", "HEAD", seconds=_ANSWER_SECONDS)
        self._git(folder, "fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", self.ref)
        # Unlike checkout, it runs no hook, and fails if a file cannot be written.
        self._git(folder, "read-tree", "--reset", "-u", "FETCH_HEAD")
        commit = self._git(folder, "rev-parse", "FETCH_HEAD^{commit}").split()[-1]
        shutil.rmtree(folder / ".git")
        return commit

    def _git(self, folder: Path, *words: str, seconds: float = _FETCH_SECONDS) -> str:
        """A login goes by the environment, so that no message, `ps` or credential store gets it."""
        environment = {name: text for name, text in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
        environment |= {**_NO_PROMPTS, "LC_ALL": "C"}
        config = list(_CONFIG)
        if self.login:
            user, _, password = self.login.partition(":")
            environment |= {"URL_USER": unquote(user), "URL_PASSWORD": unquote(password)}
            config += ["credential.helper=", f"credential.{self.server}.helper={_CREDENTIAL_HELPER}"]
        command = ["git", *(word for setting in config for word in ("-c", setting)), *words]
        status, log = execute(command, seconds, cwd=folder, env=environment, umask=0o022)
        if status:
            raise ToolchainError(f"cannot fetch {self} ({_cause(log)}); {_remedy(log)}")
        return log


def _cause(log: str) -> str:
    """git's first complaint. It may quote a URL from the user's `insteadOf`, with a token in it."""
    lines = (line.strip() for line in log.splitlines())
    cause = next((line for line in lines if line and not line.lower().startswith(_REMARKS)), "git failed")
    return re.sub(r"^(fatal|error): |(?<=://)[^/\s]+@|\.$", "", cause)[:400]


def _remedy(log: str) -> str:
    if re.search(r"couldn't find remote ref|not our ref", log):
        return "give a tag, a branch or all 40 digits of a commit"
    if was_starved(log, 0):
        return "free some memory or disk"
    return "check the URL, your access to it, and the network"
