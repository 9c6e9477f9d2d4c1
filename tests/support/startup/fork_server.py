"""Spares each of the tuner's workers the import of torch, which takes three seconds.

A worker's process starts as always, and then has its program run by a fork of a server that has imported
torch and nothing of ours. The fork gets its arguments, environment, files and limits, and each of the two
dies as the other does. A test that needs a worker to import torch itself deletes FORK_SERVER.
"""

import contextlib
import json
import os
import re
import resource
import select
import signal
import socket
import sys
import threading

WORKER = re.compile(r"autogemm\.tuning(\.| import )worker")
LIMITS = (resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_NOFILE)
MESSAGE_BYTES, MOST_FILES = 1 << 18, 64


def hand_over_if_worker(address):
    """In a `python -c` that is starting. Returns only if its program is not a worker's."""
    program = sys.orig_argv[-len(sys.argv)]
    if not WORKER.search(program):
        return
    files = [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")]
    request = {
        "program": program,
        "argv": sys.argv,
        "path": sys.path if sys.flags.safe_path else ["", *sys.path],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "limits": [resource.getrlimit(limit) for limit in LIMITS],
        "files": files,
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [json.dumps(request).encode()], files)
    status = int(server.recv(MESSAGE_BYTES))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


@contextlib.contextmanager
def serving(address):
    """Within, a server listens at this path."""
    from subprocess import PIPE

    from autogemm.compiler.processes import Child

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, __file__, str(listener.fileno())]
        server = Child(command, pass_fds=[listener.fileno()], stdout=PIPE)
    try:
        with server.process.stdout as said:  # a test may count processes, so ours are all there before it
            said.readline()
        yield
    finally:
        server.kill()


def _next_request(listener):
    """Returns in a new fork for each request, whose parent reports how it ends."""
    signal.signal(signal.SIGCHLD, lambda *_: os.waitpid(-1, os.WNOHANG))
    client, _ = listener.accept()
    while os.fork():
        client.close()
        client, _ = listener.accept()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, files, _, _ = socket.recv_fds(client, MESSAGE_BYTES, MOST_FILES)
    if not message:  # it was killed before it could ask
        os._exit(0)
    if pid := os.fork():
        try:
            threading.Thread(target=lambda: (client.recv(1), os.kill(pid, signal.SIGKILL))).start()
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    client.close()
    return json.loads(message), files


def _run(request, files):
    numbers = request["files"]
    aside = [os.dup2(file, max(*files, *numbers) + 1 + index) for index, file in enumerate(files)]
    for file in files:
        os.close(file)
    for file, number in zip(aside, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    for limit, values in zip(LIMITS, request["limits"], strict=True):
        resource.setrlimit(limit, values)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv, sys.path = request["argv"], request["path"]
    exec(request["program"], {"__name__": "__main__"})


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    print("listening", flush=True)
    select.select([listener], [], [])  # many a run starts no worker
    import torch  # noqa: F401

    _run(*_next_request(listener))


if __name__ == "__main__":
    main()
