"""The layers of the model that diffusers builds from a config."""

from collections.abc import Mapping
from typing import Any

import diffusers

from autogemm.errors import InputError
from autogemm.workloads.built import building, modules
from autogemm.workloads.layer import Model


def read(settings: Mapping[str, Any]) -> Model:
    name = str(settings["_class_name"])
    with building.on_meta("diffusers"):
        named: Any = getattr(diffusers, name, None)
        if diffusers.ModelMixin not in getattr(named, "__mro__", ()):
            raise InputError(f"diffusers {diffusers.__version__} has no such model")
        model = named.from_config({k: v for k, v in settings.items() if k != "quantization_config"})
    found = modules.read(model)
    note = "every layer is read at each of --tokens: give the image's tokens, the text's and the batch size"
    return Model(found.layers, [note, *found.notes])
