"""A small trained model's logits with quantized weights, beside those of its twin and of the original.

The twin holds the same weights dequantized, and multiplies in 16 bits. A reranker scores each of some
questions against each answer, and a language model reads a page of Python's manual. Needs transformers.
"""

import argparse
import functools
import itertools
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import autogemm

FACTS = {
    "What do bees collect from flowers?": "Bees gather nectar and pollen, and turn the nectar into honey.",
    "Why does ice float?": "Frozen water is less dense than liquid water, so it stays on top.",
    "How many legs has a spider?": "Spiders walk on eight legs, two more than insects have.",
    "Which planet is nearest the sun?": "Mercury has the smallest orbit of all the planets.",
}
WEIGHTS_ONLY = ["int4", "int8", "e4m3", "mxfp4", "nvfp4"]
WITH_ACTIVATIONS = ["int4,e4m3", "int4,int8", "int8,int8", "e4m3,e4m3", "e4m3/128,e4m3"]
TOKENS = 512


def load(name: str, where: str) -> tuple[Any, dict[str, Tensor]]:
    """The model, and its input."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = kind.from_pretrained(name, dtype=torch.float16).to(where)
    tokenize = functools.partial(transformers.AutoTokenizer.from_pretrained(name), return_tensors="pt")
    if model.can_generate():
        return model, tokenize(topics["execmodel"], truncation=True, max_length=TOKENS).to(where)
    questions, answers = zip(*itertools.product(FACTS, FACTS.values()), strict=True)
    return model, tokenize(questions, answers, padding=True).to(where)


def quantized(weight: Tensor, scheme: str) -> autogemm.QuantizedWeight:
    """Groups that do not divide K give way to 64 for int4, and to whole rows for e4m3."""
    weights, _, activations = scheme.partition(",")
    name, _, size = weights.partition("/")
    size = (int(size) if size else None) if weight.shape[1] % 128 == 0 else {"int4": 64}.get(name)
    return autogemm.quantize(weight, name, size, activations=activations or None)


def distance(found: Tensor, wanted: Tensor) -> str:
    """The largest difference; or over a vocabulary, the mean KL divergence and the top tokens' agreement."""
    if wanted.shape[-1] == 1:
        return f"{(found - wanted).abs().max():.3f}"
    found, wanted = found.float().log_softmax(-1), wanted.float().log_softmax(-1)
    agreement = (found.argmax(-1) == wanted.argmax(-1)).float().mean()
    return f"{(wanted.exp() * (wanted - found)).sum(-1).mean():.4f}, {agreement:.0%}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument(
        "--formats",
        nargs="+",
        default=WEIGHTS_ONLY + WITH_ACTIVATIONS,
        metavar="WEIGHTS[/GROUP][,ACTIVATIONS]",
    )
    options = parser.parse_args()
    model, tokens = load(options.model, "cuda" if torch.cuda.is_available() else "cpu")
    blocks = getattr(model.base_model, "encoder", model.base_model)
    layers = [each for each in blocks.modules() if isinstance(each, torch.nn.Linear)]
    original = model(**tokens).logits

    def logits(linear: object, weights: list[object]) -> Tensor:
        for layer, weight in zip(layers, weights, strict=True):
            layer.forward = functools.partial(linear, weight=weight, bias=layer.bias)
        return model(**tokens).logits

    print(f"The logits run from {original.min():.1f} to {original.max():.1f}.\n")
    print("| Scheme | From the twin | From the original | The twin, from the original |\n|---|---|---|---|")
    for scheme in options.formats:
        packed = [quantized(layer.weight, scheme) for layer in layers]
        ours = logits(autogemm.linear, packed)
        twin = logits(torch.nn.functional.linear, [each.dequantize() for each in packed])
        cells = distance(ours, twin), distance(ours, original), distance(twin, original)
        print(f"| {scheme} | {' | '.join(cells)} |", flush=True)
    print(autogemm.summary())


if __name__ == "__main__":
    main()
