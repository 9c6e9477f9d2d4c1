"""Holds the reader of configs to every model that transformers and diffusers build from their defaults.

Each model is built here too, apart from the reader. It is read rightly if each weight of a linear layer or an
expert is among the problems, with its bias, and no problem has a bias that the model lacks. Needs no GPU.

    python benchmarks/model_readers.py [NAME ...]

funnel, recurrent_gemma, t5gemma2, xlnet, zamba and WanAnimateTransformer3DModel are refused for a matrix that
is in no linear layer. NucleusMoEImageTransformer2DModel, and deepseek_v2's default config, do not say how
many experts a token goes to.
"""

import json
import re
import sys
import tempfile
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import diffusers
import huggingface_hub
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from autogemm import workloads
from autogemm.errors import InputError

TEXT_TASKS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "SEQUENCE_CLASSIFICATION", "TEXT_ENCODING")
VERDICTS = ("right", "refused", "misread", "not built")
TOKENS = 7
BARE_WEIGHTS = re.compile(r"(Router|Gate\.|Linear|Attention\.).*weight$")


def from_transformers(name, class_name):
    config = transformers.CONFIG_MAPPING[name](architectures=[class_name])
    text = config.to_json_string(use_diff=False)
    model = getattr(transformers, class_name)(config)
    if getattr(config, "text_config", None) is None:
        return text, [model]
    decoder = model.get_decoder()
    return text, [getattr(decoder, "language_model", decoder), model.get_output_embeddings()]


def from_diffusers(_, class_name):
    model = getattr(diffusers, class_name)()
    return model.to_json_string(), [model]


def cases():
    """The row of the table, the model's name, its class and how it is built."""
    classes = {}
    for task in ("IMAGE_TEXT_TO_TEXT", *TEXT_TASKS):
        for name, class_name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            classes.setdefault(name, class_name)
    for name, class_name in sorted(classes.items()):
        is_text = "text_config" not in transformers.CONFIG_MAPPING[name].sub_configs
        yield "text" if is_text else "multimodal: the language model", name, class_name, from_transformers
    for name in dir(diffusers.models):
        if re.fullmatch(r"\w*(Transformer|UNet|DiT)\w*Model", name) and hasattr(diffusers, name):
            yield "diffusers' denoisers", name, name, from_diffusers


def weights(roots):
    """Of each weight: its name, the (groups, n, k) that it may be, and whether it has a bias."""
    for root in filter(lambda root: root is not None, roots):
        for name, part in root.named_modules():
            own = dict(part.named_parameters(recurse=False))
            if isinstance(part, torch.nn.Linear | Conv1D):
                n, k = part.weight.T.shape if isinstance(part, Conv1D) else part.weight.shape
                groups = getattr(part, "n_groups", 1)
                yield name, {(groups, n // groups, k)}, "bias" in own
                continue
            for key, weight in own.items():
                has_bias = f"{key}_bias" in own or key.replace("weight", "bias") in own.keys() - {key}
                if weight.dim() == 3 and re.search("expert|moe", f"{name}{type(part)}".lower()):
                    count, a, b = weight.shape
                    if not isinstance(part, torch.nn.Conv1d) and count > 1:
                        yield f"{name}.{key}", {(count, a, b), (count, b, a)}, has_bias
                elif weight.dim() == 2 and BARE_WEIGHTS.search(f"{type(part).__name__}.{key}"):
                    yield f"{name}.{key}".removesuffix(".weight"), {(1, *weight.shape)}, has_bias


def faults(problems, weights):
    found = {(p.batch, p.n, p.k, "row0" in p.epilogue) for p in problems}
    biased = defaultdict(list)  # the widths of the layers with a bias, by their block and K
    for name, shapes, has_bias in weights:
        if 0 not in min(shapes) and not found & {(*shape, has_bias) for shape in shapes}:
            yield f"lacks {name}, {min(shapes)}{' with a bias' * has_bias}"
        for groups, n, k in shapes if has_bias else ():
            biased[name.rpartition(".")[0], groups, k].append(n)
    allowed = set()
    for (_, groups, k), widths in biased.items():
        merged = {0}
        for n in widths:
            merged |= {n + width for width in merged}
        halves = {n // 2 for n in widths if groups > 1}  # experts' gate and up, apart
        allowed |= {(groups, n, k, True) for n in merged | halves}
    yield from (f"has a bias on {each[:3]}" for each in found - allowed if each[3])


def judge(name, class_name, build, file):
    try:
        with torch.device("meta"):
            text, roots = build(name, class_name)
    except Exception as error:
        return "not built", textwrap.shorten(repr(error), 120)
    file.write_text(text)
    try:
        workload = workloads.read(file, tokens=[TOKENS], defaults={"dtype": "bf16"})
    except InputError as error:
        message = str(error).removeprefix(f"{file}: ")
        names = (name, class_name, json.loads(text).get("model_type", name))
        return "refused" if any(each in message for each in names) else "misread", message
    found = list(faults(list(workload.counts), weights(roots)))
    return ("misread", f"{found[0]}, of {len(found)} faults") if found else ("right", "")


def main(names):
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # as they are built here, some would fetch a kernel
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder:
        for row, name, class_name, build in cases():
            if name in names or not names:
                verdict, detail = judge(name, class_name, build, Path(folder, "config.json"))
                counts[row][verdict] += 1
                if detail:
                    print(f"{verdict}: {name}: {detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}, diffusers {diffusers.__version__}\n")
    print("| Models |", " | ".join(VERDICTS), "|\n" + "|---" * 5 + "|")
    for row, tally in counts.items():
        print(f"| {row} |", " | ".join(str(tally[verdict]) for verdict in VERDICTS), "|")
    return int(not counts or any(tally["misread"] for tally in counts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
