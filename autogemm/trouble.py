"""A full disk, an old driver or a fault of ours may cost a program speed, and nothing else."""

import contextlib
from collections.abc import Iterator

from autogemm.errors import AutogemmError, CacheError, InputError, NotTunedError
from autogemm.log import logger, warn_once


@contextlib.contextmanager
def or_torch(work: str) -> Iterator[None]:
    """Warns once of whatever stops `work`, and goes on. Bad settings and strict mode still raise."""
    try:
        yield
    except (InputError, NotTunedError):
        raise
    except Exception as error:
        work = "use the cache" if isinstance(error, CacheError) else work  # many steps may meet the same one
        kind = "" if isinstance(error, AutogemmError) else f"{type(error).__name__}: "
        cause = str(error).strip().partition("\n")[0]
        warn_once(f"cannot {work}, so torch's own code runs: {kind}{cause}")
        logger().debug("the failure came from:", exc_info=True)
