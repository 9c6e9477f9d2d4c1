"""`autogemm tune --vllm`, on a stand-in for vLLM. tests/integrations/test_vllm.py has the real engine."""

import json
import os

import pytest
from command_line import run

PACKAGE = {
    "usage/usage_lib.py": "class UsageContext: OPENAI_API_SERVER = 'serve'",
    "utils/argparse_utils.py": "from argparse import ArgumentParser as FlexibleArgumentParser",
    "__init__.py": """
import json, os, pathlib

class AsyncEngineArgs:
    def add_cli_args(parser):
        parser.add_argument("--model")
        parser.add_argument("--additional-config", type=json.loads, default={})
        return parser

    def from_cli_args(given):
        return given

class AsyncLLMEngine:
    @classmethod
    def from_engine_args(cls, given, usage_context):
        assert given.model != "missing"
        cls.seen = {**os.environ, **vars(given), "usage": usage_context}
        return cls()

    async def collective_rpc(self, method):
        return [True, self.seen["model"] != "untuned"]

    def shutdown(self):
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(self.seen))
""",
}


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    for name, text in PACKAGE.items():
        (file := tmp_path / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path / "vllm"


def test_the_engine_starts_as_a_server_would_and_nothing_keeps_it_from_tuning(vllm, monkeypatch):
    for name, value in {"AUTOGEMM_MODE": "frozen", "AUTOGEMM_BUDGET": "0", "VLLM_CACHE_ROOT": "warm"}.items():
        monkeypatch.setenv(name, value)
    ran = run("tune", "owner/name", "--vllm", "--effort", "full", "--", "--additional-config", '{"other": 1}')
    seen = json.loads((vllm / "seen.json").read_text())
    assert ran.status == 0 and (seen["model"], seen["usage"]) == ("owner/name", "serve")
    assert seen["additional_config"] == {"other": 1, "autogemm": True}
    assert [seen[f"AUTOGEMM_{name}"] for name in ("MODE", "BUDGET", "EFFORT")] == ["tune", "", "full"]
    assert seen["VLLM_CACHE_ROOT"] != "warm"


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("--vllm", 2, "needs a model"),
        ("--vllm -- --model name", 2, "needs a model"),
        ("name --vllm --tp 2", 2, "--tp does not go with --vllm"),
        ("name --vllm --json", 2, "--json does not go with --vllm"),
        ("name --vllm -- --port 1", 2, "vLLM refused these arguments"),
        ("missing --vllm", 1, "did not start"),
        ("untuned --vllm", 1, "are not tuned"),
    ],
)
def test_what_leaves_a_start_work_is_an_error(command, status, cause, vllm):
    assert run("tune", *command.split()).refused(status, cause)


def test_it_needs_vllm(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert run("tune", "name", "--vllm").refused(1, "needs vLLM")
