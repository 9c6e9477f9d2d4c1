"""Files of a model on the Hugging Face Hub."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub.utils

from autogemm.errors import InputError


class _NoProgressBar(huggingface_hub.utils.tqdm):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def download(model_id: str, names: Iterable[str]) -> Path:
    """Downloads those of the named files that the model has, and gives their folder in the Hub's cache."""
    try:
        return Path(
            huggingface_hub.snapshot_download(model_id, allow_patterns=list(names), tqdm_class=_NoProgressBar)
        )
    except Exception as error:  # the HTTP client's own errors come through too
        raise InputError(
            f"is no file, and the Hub did not give it ({type(error).__name__}); "
            "check the name, and for a gated model run `hf auth login`"
        ) from None
