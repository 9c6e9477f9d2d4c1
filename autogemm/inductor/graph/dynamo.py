"""Reads Dynamo's graph. It comes before autograd, so a change to it reaches the backward pass too."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node

from autogemm.inductor.values import hint


def example(node: Node) -> Any:
    """The fake tensor or symbol that Dynamo has for a node, if any."""
    return node.meta.get("example_value")


def meta_of(node: Node) -> Tensor:
    fake = example(node)
    return torch.empty([hint(size) for size in fake.shape], dtype=fake.dtype, device="meta")


def is_plain(node: Node) -> bool:
    fake = example(node)
    return type(fake) is FakeTensor and fake.layout is torch.strided and None not in map(hint, fake.shape)
