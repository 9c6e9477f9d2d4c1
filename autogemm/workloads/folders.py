"""A model's config and quantization, in its folder or on the Hub."""

import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from autogemm.errors import InputError
from autogemm.workloads import jsontext, source
from autogemm.workloads.reading import Reading

INSTALL = "pip install 'autogemm[models]'"

# Of a diffusers pipeline, the denoiser.
_CONFIGS = ("config.json", "transformer/config.json", "unet/config.json")
# With the method that each stands for, where it names none.
_QUANTIZATIONS = {
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".log", ".md", ".gz")


def is_hub_id(name: str) -> bool:
    """Whether a name is a model's on the Hub. A mistyped path is not, so it is never sent there."""
    is_path = name.lower().endswith(_FILE_SUFFIXES) or os.path.exists(name.partition("/")[0])
    return _HUB_ID.fullmatch(name) is not None and not is_path


def file_of(name: str | os.PathLike[str], reading: Reading) -> Path:
    """The file to read, for a file, a folder or a Hub id."""
    path = _download(name) if isinstance(name, str) and reading.tokens and is_hub_id(name) else Path(name)
    if not os.path.isdir(path):
        return path
    for config in _CONFIGS:
        if os.path.exists(path / config):
            if "/" in config:
                reading.note(f"of the pipeline, only {config} is read")
            return path / config
    raise InputError("holds no config.json; name a file, or a model's folder")


def quantization_beside(config: Path, reading: Reading) -> dict[str, Any] | None:
    for name, method in _QUANTIZATIONS.items():
        if config.name == "config.json" and os.path.exists(file := config.with_name(name)):
            try:
                if not jsontext.is_object(text := source.load(file)):
                    raise InputError("is not a JSON object")
                settings = jsontext.document(text)
            except InputError as error:
                raise InputError(f"{name}, beside it: {error}") from None
            reading.note(f"the quantization is read from {name}")
            if not isinstance(inner := settings.get("quantization"), dict):
                return {"quant_method": method} | settings
            # ModelOpt's, which names no algorithm if only the key-value cache is quantized.
            return inner if inner.get("quant_algo") else None
    return None


def _download(model_id: str) -> Path:
    """Downloads only a model's configs, and gives their folder in the Hub's cache."""
    if not importlib.util.find_spec("huggingface_hub"):
        raise InputError(f"is no file; to read a model on the Hub, {INSTALL}")
    from huggingface_hub import snapshot_download, utils

    class HiddenBar(utils.tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    beside = [config.replace("config.json", name) for config in _CONFIGS for name in _QUANTIZATIONS]
    try:
        return Path(snapshot_download(model_id, allow_patterns=[*_CONFIGS, *beside], tqdm_class=HiddenBar))
    except Exception as error:  # the HTTP client's own errors come through too
        raise InputError(
            f"is no file, and the Hub did not give it ({type(error).__name__}); "
            "check the name, and for a gated model run `hf auth login`"
        ) from None
