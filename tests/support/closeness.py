"""Seeded tensors, and a comparison by the norm of the error."""

import torch


def randn(*shape, where="cpu", dtype=torch.bfloat16, scale=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return (torch.randn(shape, generator=generator) * scale).to(where, dtype)


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(actual, expected, within=8e-3):
    """By default, a few roundings to bf16."""
    assert error(actual, expected) <= within
