"""The one logger. It follows the application's logging unless AUTOGEMM_LOG_LEVEL is set."""

import functools
import logging

from autogemm import settings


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
