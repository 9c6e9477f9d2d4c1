"""Finds the layers that a checkpoint's quantization names."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from autogemm.errors import InputError
from autogemm.workloads.layer import Layer
from autogemm.workloads.reading import shown

# Checkpoints and versions of transformers nest the language model in different ways.
_NESTING = re.compile(r"^((model|language_model|thinker)(\.|$))+")
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")
_EXPRESSION = re.compile(r"^re:|^(?=\.\*|.*[\\^$|(])")  # transformers needs no "re:"
# Parts that checkpoints list, and that are never read as layers. A stack of experts goes by its first.
_NO_LAYER = re.compile(
    r"norm|embed|conv|vis(ual|ion)|audio|projector|mtp|bias|experts\.([1-9]|0\.(up|w3))", re.I
)


class LayerIndex:
    """A model's layers, under the names of both the model and its checkpoint."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._spellings = {layer: set(_spellings(layer)) for layer in layers}
        self._by_part: dict[str, set[Layer]] = defaultdict(set)
        for layer, names in self._spellings.items():
            for words in (name.split(".") for name in names):
                for start, end in combinations(range(len(words) + 1), 2):
                    self._by_part[".".join(words[start:end])].add(layer)
        self.unmatched: dict[str, None] = {}  # the names asked for that might have been layers, in order

    def find(self, names: Iterable[str]) -> set[Layer]:
        """The layers that any name stands for: a layer's or a block's, a glob, or a regular expression."""
        found: set[Layer] = set()
        for name in names:
            found |= (matches := self._matches(name))
            if not matches and not _NO_LAYER.search(name):
                self.unmatched[name] = None
        return found

    def _matches(self, name: str) -> set[Layer]:
        if marked := _EXPRESSION.search(name):
            return self._matching(name[marked.end() :], _PREFIXES)
        glob = _NESTING.sub("", name.removesuffix(".weight")) or "*"
        if not set(glob) & set("*?["):
            return self._by_part.get(glob, set())
        either = (fnmatch.translate(f"*.{glob}{end}") for end in ("", ".*"))
        return self._matching("|".join(either), ["."])

    def _matching(self, pattern: str, prefixes: Sequence[str]) -> set[Layer]:
        try:
            expression = re.compile(pattern)
        except re.error as error:
            raise InputError(f"the quantization's pattern {shown(pattern)} is faulty: {error}") from None
        return {
            layer
            for layer, names in self._spellings.items()
            if any(expression.match(prefix + name) for name in names for prefix in prefixes)
        }


def _spellings(layer: Layer) -> Iterator[str]:
    for name in filter(None, (layer.name, layer.stored_name)):
        yield (name := _NESTING.sub("", name))
        if layer.experts:  # a checkpoint may name each expert, and its gate apart
            yield re.sub(r"\.experts\.(?![0-9])", ".experts.0.", name).replace("gate_up_proj", "gate_proj")
