"""Builds another library's model with no weights and no code from the Hub."""

import contextlib
import importlib.util
import logging
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from autogemm import patching
from autogemm.errors import InputError


@contextlib.contextmanager
def on_meta(library: str) -> Iterator[None]:
    """Builds modules on the meta device. Any failure inside is blamed on the config."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # the library's advice is for those who run the model
    try:
        with _no_hub_kernels(), warnings.catch_warnings(action="ignore"), torch.device("meta"):
            yield
    except InputError:
        raise
    except Exception as error:
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200, placeholder=" ...")
        raise InputError(f"{library} cannot build it ({cause})") from None
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _no_hub_kernels() -> Iterator[None]:
    """Refuses the Hub's kernels, which some models load on import or when built, despite the variable."""
    is_refusing = True

    def get_kernel(*args: Any, **kwargs: Any) -> Any:
        if is_refusing:
            raise ImportError("no Hub code")
        return load(*args, **kwargs)  # for a module that imported this function meanwhile

    with contextlib.ExitStack() as stack:
        stack.enter_context(patching.variable("USE_HUB_KERNELS", "NO"))
        if importlib.util.find_spec("kernels"):
            kernels = importlib.import_module("kernels")
            load = kernels.get_kernel
            stack.enter_context(patching.attribute(kernels, "get_kernel", get_kernel))
        try:
            yield
        finally:
            is_refusing = False
