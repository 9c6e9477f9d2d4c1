"""Runs first in every Python that a test starts, or that one of those does."""

import atexit
import gc
import os
import sys

# A third of a short life with torch goes to looking for cycles among its modules, as they load and at exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)


def stand_in_gpus():
    """The CPU as a Ray node's GPU, which the planted family needs. Ray names the one that an actor has."""
    uuid = f"{os.environ['NODE_NAME']}-{os.environ.get('CUDA_VISIBLE_DEVICES')}"
    return (replace(device.CPU, name=os.environ["NODE_GPU"], uuid=uuid),)


if os.environ.get("FORK_SERVER") and sys.argv[0] == "-c":
    import fork_server

    fork_server.hand_over_if_worker(os.environ["FORK_SERVER"])

if os.environ.get("SHARES_THE_GPU"):  # in a test of values, any timing will do
    from autogemm.imports import when_imported

    when_imported(
        "autogemm.tuning.beside.paused", lambda paused: setattr(paused, "_MOST_NOISE", float("inf"))
    )

if os.environ.get("NODE_GPU"):
    from dataclasses import replace

    from autogemm import device

    device.gpus = stand_in_gpus
