"""On the path of a test's Ray node. It makes the CPU that node's GPU, as the planted family needs."""

import os
from dataclasses import replace

from autogemm import device


def gpus():
    """Ray names the GPU that it has given to an actor."""
    uuid = f"{os.environ['NODE_NAME']}-{os.environ.get('CUDA_VISIBLE_DEVICES')}"
    return (replace(device.CPU, name=os.environ["NODE_GPU"], uuid=uuid),)


if os.environ.get("NODE_GPU"):
    device.gpus = gpus
