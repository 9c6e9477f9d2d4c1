"""Builds another library's model with no weights and no code from the Hub."""

import contextlib
import logging
import os
import textwrap
import warnings
from collections.abc import Iterator
from unittest import mock

import torch

from autogemm.errors import InputError


@contextlib.contextmanager
def on_meta(library: str) -> Iterator[None]:
    """Any failure inside is taken for the config's."""
    try:
        # Some models load a kernel from the Hub as they are built.
        with mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"), _quiet(library), torch.device("meta"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{library} cannot build it ({summary(error)})") from None


@contextlib.contextmanager
def _quiet(library: str) -> Iterator[None]:
    """Its advice is for those who run the model."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def summary(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200, placeholder=" ...")
