"""transformers' eager `generate` with `accelerate`, beside stock: tokens a second, and the first one's wait.

The model has the layers of Llama 2 7B, with random weights. Each wait is that of a fresh process, and they
run one at a time.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROUNDS = 7


def seconds(work: Callable[[], object]) -> float:
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def measure(args: argparse.Namespace) -> dict[str, object]:
    """Builds the model at once, and measures when a line arrives."""
    import torch
    import transformers

    import autogemm

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"hidden_size": args.hidden, "intermediate_size": args.inner, "num_hidden_layers": args.layers}
    with torch.device(device):
        config = transformers.LlamaConfig(**sizes, eos_token_id=None, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(3, config.vocab_size, (args.batch, args.prompt))
    stock = copy.deepcopy(model) if args.step == "empty" else None
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit()

    def generate(model: torch.nn.Module, count: int) -> float:
        return seconds(lambda: model.generate(prompt, max_new_tokens=count, do_sample=False))

    figures: dict[str, object] = {}
    if args.step != "stock":
        weights = None if args.weights == "bf16" else args.weights
        figures["accelerate"] = seconds(lambda: autogemm.accelerate(model, weights=weights))
    figures["first"] = generate(model, 1)
    if stock:
        generate(model, 2)
        autogemm.wait()

        def rate(model: torch.nn.Module) -> float:
            return args.batch * args.tokens / (generate(model, args.tokens + 1) - generate(model, 1))

        rounds = [(rate(model), rate(stock)) for _ in range(ROUNDS + 1)][1:]
        figures["ours"], figures["stock"] = map(statistics.median, zip(*rounds, strict=True))
        figures["least"] = min(ours / theirs for ours, theirs in rounds)
    return figures | {"summary": repr(autogemm.summary())}


def start(step: str, weights: str, cache: Path) -> subprocess.Popen[str]:
    settings = {"AUTOGEMM_CACHE_DIR": str(cache), "AUTOGEMM_MODE": "tune"}
    if step == "bundle":
        settings |= {"AUTOGEMM_MODE": "frozen", "AUTOGEMM_NVCC": os.devnull}
    command = [sys.executable, __file__, *sys.argv[1:], "--step", step, "--weights", weights]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | settings)


def finish(process: subprocess.Popen[str]) -> dict:
    out, _ = process.communicate("\n")
    if process.returncode:
        sys.exit("a measurement failed")
    return json.loads(out.splitlines()[-1])


def command(cache: Path, *words: object) -> None:
    environment = os.environ | {"AUTOGEMM_CACHE_DIR": str(cache)}
    line = [sys.executable, "-m", "autogemm", *map(str, words)]
    subprocess.run(line, env=environment, check=True, stdout=subprocess.DEVNULL)


def compare(formats: list[str], folder: Path) -> None:
    runs = [("stock", "bf16"), *((step, each) for each in formats for step in ("empty", "bundle"))]
    processes = {run: start(*run, folder.joinpath("-".join(run))) for run in runs}
    for process in processes.values():
        process.stdout.readline()
    print(f"Stock's first token: {finish(processes['stock', 'bf16'])['first']:.2f} s\n")
    columns = "Weights|Tokens/s|Stock bf16|Ratio|Worst round|accelerate s|First token s|From a bundle s"
    print(f"| {columns.replace('|', ' | ')} |\n" + "|---" * 8 + "|")
    summaries = []
    for each in formats:
        cold = finish(processes["empty", each])
        command(folder / f"empty-{each}", "export", folder / f"{each}.zip")
        command(folder / f"bundle-{each}", "import", folder / f"{each}.zip")
        warm = finish(processes["bundle", each])
        ours, stock = cold["ours"], cold["stock"]
        rates = f"{ours:.0f} | {stock:.0f} | {ours / stock:.2f} | {cold['least']:.2f}"
        waits = f"{warm['accelerate']:.2f} | {cold['first']:.1f} | {warm['first']:.2f}"
        print(f"| {each} | {rates} | {waits} |", flush=True)
        summaries += [f"{each}:\n{cold['summary']}", f"{each}, from the bundle:\n{warm['summary']}"]
    print("", *summaries, sep="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 8, "hidden": 4096, "inner": 11008, "batch": 1, "prompt": 128, "tokens": 32}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--weights", default="bf16,int4")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        print(json.dumps(measure(args)))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(args.weights.split(","), Path(folder))


if __name__ == "__main__":
    main()
