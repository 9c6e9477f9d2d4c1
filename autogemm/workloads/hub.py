"""Files of a model on the Hugging Face Hub."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub.utils

from autogemm.errors import InputError


def download(model_id: str, names: Iterable[str]) -> Path:
    """The folder in the Hub's cache that holds those of the named files that the model has."""
    try:
        with huggingface_hub.utils.disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(model_id, allow_patterns=list(names)))
    except Exception as error:  # the HTTP client's own errors come through too
        raise InputError(
            f"is no file, and the Hub did not give it ({type(error).__name__}); "
            "check the name, and for a gated model run `hf auth login`"
        ) from None
