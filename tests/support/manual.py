"""Reads the manual's code blocks, and runs those of a page in order, as a reader would.

A word after a block's language says where it holds: `gpu` or `cpu`. A `text` block is what the block before
it prints, unless it is a `sample`. A tiny model stands in for the manual's, so numbers are not compared.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from markdown_it import MarkdownIt
from tiny_models import build, save_with_tokenizer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SHELL = f"""
python() {{ '{sys.executable}' "$@"; }}
autogemm() {{ python -m autogemm "$@"; }}
pip() {{ python -m pip "$@" --quiet --no-index --no-build-isolation --target=installed; }}
"""
_SETUP = re.compile(r"python3 -m venv .* && \.venv/bin/")  # .ci/run does that, and then runs pytest


class Block(NamedTuple):
    language: str
    mark: str
    text: str


def blocks(page):
    tokens = MarkdownIt().parse(page.read_text())
    found = [x for x in tokens if x.type in ("fence", "code_block")]
    return [Block(*x.info.partition(" ")[::2], x.content) for x in found]


def pages_with_code(*marks):
    pages = [page for page in PAGES if any(x.language != "text" and x.mark in marks for x in blocks(page))]
    return [pytest.param(page, id=page.stem) for page in pages]


def _wording(text):
    """Without numbers, digests, and the mark of further layers."""
    return re.sub(r"\+\w+|[0-9][0-9,.]*|, \.\.\.", "", text).split()


def _run(block, names):
    if block.language == "python":
        with contextlib.redirect_stdout(io.StringIO()) as out:
            exec(block.text, names)
        return out.getvalue()
    script = _SETUP.sub("", block.text)
    if script == "pytest\n":
        return ""
    done = subprocess.run(["bash", "-ec", _SHELL + script], capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def follow(page, where, folder, monkeypatch):
    """Runs what holds on a "cpu" or a "gpu", in `folder`, and checks what it prints."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(folder / "installed"), prepend=os.pathsep)
    shutil.copytree(ROOT / "examples", "examples")
    if MODEL in page.read_text():
        heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}
        sizes = {"hidden_size": 384, "intermediate_size": 512, "vocab_size": 256, "num_hidden_layers": 1}
        save_with_tokenizer(build(dtype=torch.bfloat16, **heads, **sizes, tie_word_embeddings=True), MODEL)

    names, printed = {}, ""
    for block in blocks(page):
        if block.mark not in ("", where):
            continue
        if block.language == "text":
            assert _wording(printed) == _wording(block.text), printed
        else:
            printed = _run(block, names)
