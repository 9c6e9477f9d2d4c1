"""The examples for other libraries, run as their users would."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from tiny_models import build, save_with_tokenizer

from autogemm.inductor.select import contest

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler")

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def number(text, after):
    return float(re.search(rf"{after}: ([0-9.]+)", text)[1])


def test_the_trainer_trains_on_our_kernels_and_saves_a_plain_model(
    example, planted, fixed_times, fastest, launches
):
    fastest(contest.FUSED)
    out = example("train_with_trainer.py")
    assert number(out, "saved model") < number(out, "start") - 1
    assert {problem.layout for problem in launches} >= {"rcr", "rrr"}


@pytest.mark.parametrize("name", ["transformers_experts.py", "torchao_layers.py"])
def test_an_example_agrees_with_its_library(name, example):
    assert number(example(name), "own") < 0.03


def test_a_folders_model_is_quantized_and_generates(example, tmp_path):
    save_with_tokenizer(build(), tmp_path)
    out = example("accelerate_model.py", tmp_path, "int4")
    assert "14  linear layer, int4" in out
    assert len(re.findall(r"\bw[0-9]+", out)) == 1 + 8


def test_a_package_gives_what_its_model_gave(example, tmp_path):
    built, served = (example("export_model.py", step, tmp_path / "model.pt2") for step in ("build", "serve"))
    assert number(served, "output") == pytest.approx(number(built, "output"), rel=0.01)
