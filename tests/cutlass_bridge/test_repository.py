"""git+URL@TAG, with the real git, on repositories and loopback servers that the tests make."""

import base64
import logging
import os
import shutil
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from children import output_of, start, stop_leaving_no_orphans, wait_until
from command_line import contents, run
from cutlass_copies import relabelled_copy

from autogemm import families
from autogemm.cutlass_bridge import Installation, Repository, locate, repository
from autogemm.errors import InputError, ToolchainError
from autogemm.upgrade import sides

LOCATE = "from autogemm.cutlass_bridge import locate; print(locate().commit)"
SECRET = "s3cret"


def git(folder, *words):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    return subprocess.check_output(["git", "-C", folder, *identity, *words], text=True).strip()


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message=A change")
    return git(folder, "rev-parse", "HEAD")


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def copies(cache):
    return list(cache.glob("checkouts/*"))


@pytest.fixture(autouse=True)
def git_config(tmp_path, monkeypatch, empty_cache):
    """The user's own, which is empty. No proxy stands between git and the tests' servers."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path / "gitconfig"


@pytest.fixture
def origin(tmp_path):
    """A small stand-in for CUTLASS. The tag v1 is annotated, and main is a commit ahead of it."""
    folder = tmp_path / "served/cutlass"
    folder.mkdir(parents=True)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "config", "uploadpack.allowFilter", "true")
    commit(folder, {"python/cutlass_library/generator.py": "", "include/a.h": "one\n", "docs/include/x": "x"})
    git(folder, "tag", "--message=A release", "v1")
    commit(folder, {"include/a.h": "two\n"})
    return folder


@pytest.fixture
def watched_git(tmp_path, monkeypatch):
    """The real git, behind a script that lists its commands, and then runs the script `after`."""
    log, after = tmp_path / "commands", script(tmp_path / "after", "")
    script(tmp_path / "bin/git", f'echo "$*" >> {log}; {shutil.which("git")} "$@" && {after} "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return log


class GitHandler(BaseHTTPRequestHandler):
    """git's own backend, for clients that give the server's `login`."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != f"Basic {base64.b64encode(self.server.login).decode()}":
            self.wfile.write(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
            return
        path, _, query = self.path.partition("?")
        request = {"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query}
        request |= {"GIT_PROJECT_ROOT": self.server.root, "GIT_HTTP_EXPORT_ALL": "1"}
        for name in ("CONTENT_TYPE", "HTTP_CONTENT_ENCODING", "HTTP_GIT_PROTOCOL"):
            request[name] = self.headers.get(name.removeprefix("HTTP_").replace("_", "-"), "")
        reply = subprocess.run(
            ["git", "http-backend"], input=body, capture_output=True, env=os.environ | request
        )
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply.stdout)

    do_POST = do_GET


@pytest.fixture
def server(origin):
    with ThreadingHTTPServer(("127.0.0.1", 0), GitHandler) as served:
        served.root, served.login = str(origin.parent), f"me:{SECRET}".encode()
        served.address = f"127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def dead_port():
    """It refuses connections until it is told to listen, and then never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held, f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize("can_filter", ["true", "false"])
def test_a_tag_a_branch_and_a_commit_are_fetched(origin, can_filter):
    git(origin, "config", "uploadpack.allowFilter", can_filter)
    first, second = git(origin, "rev-parse", "main~", "main").split()
    for ref, expected in {"v1": (first, "one\n"), "main": (second, "two\n"), first: (first, "one\n")}.items():
        found = sides.resolve(f"git+file://{origin}@{ref}")
        assert (found.commit, (found.include / "a.h").read_text()) == expected
        assert sorted(os.listdir(found.path)) == ["autogemm-commit", "include", "python"]


def test_neither_history_nor_other_files_are_sent(origin):
    for unneeded in git(origin, "rev-parse", "v1:include/a.h", "main:docs/include/x").split():
        (origin / ".git/objects" / unneeded[:2] / unneeded[2:]).unlink()
    assert sides.resolve(f"git+file://{origin}@main").commit
    with pytest.raises(InputError, match="cannot fetch"):  # which shows that a file that is sent is missed
        sides.resolve(f"git+file://{origin}@v1")


def test_a_copy_stays_at_its_commit_and_needs_no_git(origin, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_CUTLASS_DIR", f"git+file://{origin}@v1")
    first = locate().commit
    git(origin, "tag", "--force", "v1", "main")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert locate().commit == sides.resolve(os.environ["AUTOGEMM_CUTLASS_DIR"]).commit == first
    shutil.rmtree(locate().path)
    assert locate().commit == git(origin, "rev-parse", "main")


def test_prune_keeps_a_copy_and_clear_deletes_it(origin, empty_cache):
    home = sides.resolve(f"git+file://{origin}@v1").path
    assert run("cache", "prune").status == 0
    assert copies(empty_cache) == [home]
    assert run("cache", "clear").status == 0
    assert not copies(empty_cache)


def test_an_upgrade_check_names_the_commit_and_keeps_no_secret(origin, server, tmp_path, caplog):
    shutil.rmtree(origin / "python")
    shutil.copytree(relabelled_copy(tmp_path / "real", 9), origin, dirs_exist_ok=True)
    head, url = commit(origin, {}), f"git+http://me:{SECRET}@{server.address}/cutlass@main"
    files = [f"--{kind}={tmp_path}/{kind}" for kind in ("junit", "markdown", "save-snapshot")]
    caplog.set_level(logging.DEBUG, "autogemm")
    ran = run("check-upgrade", "installed", url, "--arch=sm_75", "--no-compile", "--json", *files)
    assert ran.json["new"] == f"{Installation.at(origin).identity} (commit {head[:12]})"
    assert f"fetching git+http://{server.address}/cutlass@main" in caplog.text
    assert SECRET not in str([ran, caplog.text, contents(tmp_path)])


@pytest.mark.parametrize(("user", "password"), [("me", f"{SECRET}/@:%$ '"), (SECRET, None)])
def test_a_login_reaches_only_the_server(server, watched_git, git_config, tmp_path, user, password):
    git_config.write_text(f"[credential]\nhelper = store --file={tmp_path}/stored\n")
    server.login = f"{user}:{password or ''}".encode()
    login = f"{user}:{quote(password, safe='')}" if password else user
    script(
        tmp_path / "after", f"! grep -r '[{SECRET[0]}]{SECRET[1:]}' {tmp_path}"
    )  # even while it is under way
    url = f"git+http://{login}@{server.address}/cutlass@v1"
    assert sides.resolve(url) == sides.resolve(f"git+http://another:token@{server.address}/cutlass@v1")
    assert " fetch " in watched_git.read_text()
    assert SECRET not in str([contents(tmp_path), Repository.parse(url)])


def test_the_users_own_credential_helper_serves(server, git_config, tmp_path):
    (tmp_path / "stored").write_text(f"http://me:{SECRET}@{server.address}\n")
    git_config.write_text(f"[credential]\nhelper = store --file={tmp_path}/stored\n")
    assert sides.resolve(f"git+http://{server.address}/cutlass@v1").commit


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("git+http://me:{secret}@{server}/cutlass@v2", "(couldn't find remote ref v2); give a tag"),
        ("git+http://me:{secret}@{server}/cutlass@" + "1" * 40, "not our ref"),
        ("git+http://you:{secret}@{server}/cutlass@v1", "(Authentication failed"),
        ("git+http://{secret}@{dead}/cutlass@v1", "and the network"),
        ("git+file://{origin}/nowhere@v1", "does not appear to be a git repository); check the URL"),
        ("git+http://me:{secret}@{server}/cutlass", "is written git+URL@TAG"),
        ("git+http://me:a/{secret}@{server}/cutlass", "is written git+URL@TAG"),
        ("git+http://me:%0A{secret}@{server}/cutlass@v1", "is written git+URL@TAG"),
        ("git+http://{server}/cutlass?token={secret}@v1", "is written git+URL@TAG"),
        ("http://me:{secret}@{server}/cutlass@v1", "is written git+URL@TAG"),
        ("git+file://{origin}@--all", "is written git+URL@TAG"),
        ("git+{origin}@v1", "is written git+URL@TAG"),
    ],
)
def test_what_cannot_be_fetched_gets_one_line(
    origin, server, dead_port, empty_cache, monkeypatch, spelling, cause
):
    url = spelling.format(secret=SECRET, server=server.address, dead=dead_port[1], origin=origin)
    ran = run("check-upgrade", "installed", url)
    assert ran.refused(2, cause)
    monkeypatch.setenv("AUTOGEMM_CUTLASS_DIR", url)
    with pytest.raises(ToolchainError) as raised:
        locate()
    assert cause in str(raised.value)
    assert SECRET not in ran.err + str(raised.value)
    assert not [*copies(empty_cache), *empty_cache.glob("scratch/*")]


def test_a_repository_of_something_else_is_refused(origin, empty_cache):
    git(origin, "rm", "-r", "--quiet", "include", "python")
    commit(origin, {})
    assert run("check-upgrade", "installed", f"git+file://{origin}@main").refused(
        2, "holds no cutlass_library"
    )
    assert not copies(empty_cache)


def test_a_missing_git_is_named(origin, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert run("check-upgrade", "installed", f"git+file://{origin}@v1").refused(2, "git is needed")


def test_a_silent_host_is_waited_for_once(dead_port, watched_git, monkeypatch):
    dead_port[0].listen()
    monkeypatch.setattr(repository, "_ANSWER_SECONDS", 0.5)
    monkeypatch.setenv("AUTOGEMM_CUTLASS_DIR", f"git+http://{dead_port[1]}/cutlass@v1")
    assert families.registry()["cutlass"].toolchain()["cutlass"] is None
    with pytest.raises(ToolchainError, match=r"no answer in 0\.5 s"):
        locate()
    assert watched_git.read_text().count("ls-remote") == 1


@pytest.mark.parametrize("login", ["", f"{SECRET}@"])
def test_git_asks_nobody_for_a_password(server, git_config, tmp_path, monkeypatch, login):
    """The user's configuration may put a token into the URL, and git then quotes it."""
    asker = script(tmp_path / "asker", f"touch {tmp_path}/asked")
    rewritten = f'[url "http://{login}{server.address}/"]\ninsteadOf = http://{server.address}/\n'
    git_config.write_text(f"[core]\naskPass = {asker}\n{rewritten}")
    for name in ("GIT_ASKPASS", "SSH_ASKPASS"):
        monkeypatch.setenv(name, str(asker))
    ran = run("check-upgrade", "installed", f"git+http://{server.address}/cutlass@v1")
    assert ran.refused(2, "terminal prompts disabled")
    assert SECRET not in ran.err
    assert not (tmp_path / "asked").exists()


def test_ssh_gets_the_account_and_no_way_to_prompt(dead_port, tmp_path, monkeypatch):
    ssh = script(tmp_path / "ssh", 'true 2>&- </dev/tty || echo "$SSH_ASKPASS for $*" >&2; exit 255')
    monkeypatch.setenv("GIT_SSH_COMMAND", str(ssh))
    ran = run("check-upgrade", "installed", f"git+ssh://git:{SECRET}@{dead_port[1]}/cutlass@v1")
    assert ran.refused(2, "(false for ")
    assert " git@127.0.0.1 " in ran.err
    assert SECRET not in ran.err


def test_a_server_does_not_fetch(origin, empty_cache, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_CUTLASS_DIR", url := f"git+file://{origin}@v1")
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    with pytest.raises(ToolchainError, match="only AUTOGEMM_MODE=tune fetches it"):
        locate()
    assert not empty_cache.exists()
    assert sides.resolve(url) == locate()


def test_the_users_repository_and_habits_are_left_out(origin, git_config, tmp_path, monkeypatch):
    """As in a pre-commit hook."""
    git(tmp_path, "clone", "--quiet", origin, "mine")
    before = contents(tmp_path / "mine")
    git_config.write_text("[core]\nautocrlf = true\n")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "mine/.git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "mine/.git/index"))
    mask = os.umask(0)
    try:
        found = sides.resolve(f"git+file://{origin}@v1")
    finally:
        os.umask(mask)
    assert (found.include / "a.h").read_bytes() == b"one\n"
    assert not [path for path in (found.path, *found.path.rglob("*")) if path.stat().st_mode & 0o022]
    assert contents(tmp_path / "mine") == before


def test_many_processes_make_one_fetch(origin, watched_git, empty_cache, tmp_path):
    """The first to fetch goes on only when all have looked into the cache."""
    looked = "from autogemm.cache import locks; import os, sys; adding = locks.adding; "
    looked += "locks.adding = lambda: os.mkdir(sys.argv[1]) or adding(); "
    script(tmp_path / "after", f"until [ $(ls {tmp_path} | grep -c looked) = 4 ]; do sleep 0.05; done")
    setting = {"AUTOGEMM_CUTLASS_DIR": f"git+file://{origin}@v1"}
    processes = [start(looked + LOCATE, tmp_path / f"looked{i}", **setting) for i in range(4)]
    assert set(map(output_of, processes)) == {git(origin, "rev-parse", "v1^{commit}")}
    assert watched_git.read_text().count(" fetch ") == len(copies(empty_cache)) == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_fetch_leaves_no_copy(origin, watched_git, empty_cache, tmp_path, monkeypatch, number):
    script(tmp_path / "after", f'case "$*" in *read-tree*) touch {tmp_path}/midway; sleep 600;; esac')
    monkeypatch.setenv("AUTOGEMM_CUTLASS_DIR", f"git+file://{origin}@v1")
    process = start(LOCATE)
    wait_until((tmp_path / "midway").exists)
    assert run("cache", "prune").refused(1, "is using")
    stop_leaving_no_orphans(process, number)
    assert not copies(empty_cache)
    assert run("cache", "prune").status == 0
    assert not contents(empty_cache)
    script(tmp_path / "after", "")
    assert (locate().include / "a.h").read_text() == "one\n"
