"""A small trained model with quantized weights, beside its twin that holds them dequantized.

It is a reranker, which scores each of some questions against each answer. Needs transformers.
"""

import argparse
import functools
import itertools

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import autogemm

FACTS = {
    "What do bees collect from flowers?": "Bees gather nectar and pollen, and turn the nectar into honey.",
    "Why does ice float?": "Frozen water is less dense than liquid water, so it stays on top.",
    "How many legs has a spider?": "Spiders walk on eight legs, two more than insects have.",
    "Which planet is nearest the sun?": "Mercury has the smallest orbit of all the planets.",
}


def pairs() -> list[tuple[str, ...]]:
    return list(zip(*itertools.product(FACTS, FACTS.values()), strict=True))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--formats", nargs="+", default=["int4", "int8", "e4m3", "mxfp4", "nvfp4"])
    options, where = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForSequenceClassification.from_pretrained(options.model, dtype=torch.float16).to(where)
    tokens = AutoTokenizer.from_pretrained(options.model)(*pairs(), padding=True, return_tensors="pt").to(
        where
    )
    layers = [each for each in model.base_model.encoder.modules() if isinstance(each, torch.nn.Linear)]
    original = model(**tokens).logits

    def logits(linear: object, weights: list[object]) -> Tensor:
        for layer, weight in zip(layers, weights, strict=True):
            layer.forward = functools.partial(linear, weight=weight, bias=layer.bias)
        return model(**tokens).logits

    print(f"The logits run from {original.min():.1f} to {original.max():.1f}. Their largest differences:")
    for name in options.formats:
        packed = [autogemm.quantize(layer.weight, name) for layer in layers]
        ours, twin = (
            logits(autogemm.linear, packed),
            logits(torch.nn.functional.linear, [w.dequantize() for w in packed]),
        )
        print(
            f"{name}: {(ours - twin).abs().max():.3f} from the twin, "
            f"which is {(twin - original).abs().max():.3f} from the original"
        )
    print(autogemm.summary())


if __name__ == "__main__":
    main()
