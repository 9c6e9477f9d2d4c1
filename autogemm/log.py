"""The one logger. It follows the application's logging unless AUTOGEMM_LOG_LEVEL is set."""

import contextlib
import functools
import logging
from collections.abc import Iterator

from autogemm import settings
from autogemm.errors import AutogemmError, InputError, NotTunedError

# The first message for each cause. A full disk fails many kinds of work, each on a file of its own.
_warnings: dict[object, str] = {}


@functools.cache
def logger() -> logging.Logger:
    log = logging.getLogger("autogemm")
    if (level := settings.log_level()) is not None:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("autogemm: %(message)s"))
        log.addHandler(handler)
        log.setLevel(level)
        log.propagate = False
    return log


@functools.cache
def warn_once(message: str) -> None:
    logger().warning("%s", message)


@contextlib.contextmanager
def or_torch(work: str) -> Iterator[None]:
    """Warns once of whatever stops `work`, and goes on. Bad settings and strict mode still raise.

    A full disk, an old driver or a fault of ours may cost a program speed, and nothing else.
    """
    try:
        yield
    except (InputError, NotTunedError):
        raise
    except Exception as error:
        kind = "" if isinstance(error, AutogemmError) else f"{type(error).__name__}: "
        cause = kind + str(error).strip().partition("\n")[0]
        number = getattr(error.__cause__ or error, "errno", None)
        warn_once(_warnings.setdefault(number or cause, f"cannot {work}, so torch's own code runs: {cause}"))
        logger().debug("the failure came from:", exc_info=True)
