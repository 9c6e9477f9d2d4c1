"""Builds another library's model with no weights and no code from the Hub."""

import contextlib
import importlib.util
import logging
import os
import pkgutil
import textwrap
import warnings
from collections.abc import Iterator
from unittest import mock

import torch

from autogemm.errors import InputError

_LOADER = "kernels.get_kernel"


@contextlib.contextmanager
def on_meta(library: str) -> Iterator[None]:
    """Any failure inside is taken for the config's."""
    try:
        with _no_hub_kernels(), _quiet(library), torch.device("meta"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{library} cannot build it ({summary(error)})") from None


@contextlib.contextmanager
def _no_hub_kernels() -> Iterator[None]:
    """Some models load one as they are built, and GPT-Neo does on import, whatever the variable says."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        if importlib.util.find_spec("kernels"):
            refusal = mock.Mock(wraps=pkgutil.resolve_name(_LOADER), side_effect=ImportError("no Hub code"))
            stack.enter_context(mock.patch(_LOADER, refusal))
            stack.callback(
                setattr, refusal, "side_effect", None
            )  # for a module that has imported it meanwhile
        yield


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
