"""A model by its folder or its Hub id. The Hub here is a folder, or a server on loopback."""

import http.server
import json
import os
import subprocess
import sys
import threading

import huggingface_hub
import pytest
from workload_files import LLAMA, problems, without

from autogemm import Problem, workloads
from autogemm.cli import inputs
from autogemm.errors import InputError

SMALL = LLAMA | {"num_hidden_layers": 1}
FLUX = {
    "_class_name": "FluxTransformer2DModel",
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 2,
    "attention_head_dim": 128,
}


@pytest.fixture
def folder(tmp_path):
    def fill(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path

    return fill


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    asked = []

    def download(name, allow_patterns, **_):
        asked.append((name, allow_patterns))
        if name != "owner/model":
            raise OSError("404")
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return asked


def listed(model, **options):
    return list(workloads.read(model, tokens=[16], **options).counts)


def test_a_folder_reads_as_its_config(folder):
    assert listed(folder({"config.json": SMALL})) == problems(SMALL, tokens=[16])


def test_of_a_hub_model_only_configs_are_fetched(folder, downloads):
    folder({"config.json": SMALL})
    assert list(inputs.read(["owner/model"], "16", None, {}).counts) == problems(SMALL, tokens=[16])
    ((_, patterns),) = downloads
    assert all(name.endswith("config.json") and "*" not in name for name in patterns)


@pytest.mark.parametrize(
    ("name", "tokens"), [("owner/shapes.csv", "16"), ("owner/model", None), ("a/b/c", "16")]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(downloads, name, tokens):
    with pytest.raises(InputError, match="neither a file nor a shape"):
        inputs.read([name], tokens, None, {})
    assert not downloads


class Hub(http.server.BaseHTTPRequestHandler):
    """Has one model, with a config and weights."""

    def do_HEAD(self):
        config, commit = json.dumps(SMALL).encode(), "0" * 40
        names = ("config.json", "model.safetensors")
        answers = {
            "/revision/": {"id": "owner/model", "sha": commit, "siblings": [{"rfilename": x} for x in names]},
            "/tree/": [{"type": "file", "path": x, "size": len(config), "oid": "1" * 40} for x in names],
            "/config.json": SMALL,
        }
        found = [json.dumps(answer).encode() for part, answer in answers.items() if part in self.path]
        self.body = b"".join(found)
        self.send_response(200 if found else 404)
        for header in (("X-Repo-Commit", commit), ("ETag", "1" * 40), ("Content-Length", len(self.body))):
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


@pytest.mark.parametrize("release", ["this one", "1.13"])
def test_a_model_is_downloaded_with_no_progress_bar_and_then_read_offline(tmp_path, release):
    script = "import sys, huggingface_hub.utils as utils; from autogemm import cli\n"
    script += "sys.modules['transformers'] = None\n"  # which is slow to import
    if release == "1.13":  # where this is no context manager
        script += "utils.disable_progress_bars = lambda name=None: None\n"
    command = [sys.executable, "-c", script + "sys.exit(cli.main())", "tune", "owner/model", "--tokens=16"]
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        hub |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        for offline in "01":
            environment = os.environ | hub | {"HF_HUB_OFFLINE": offline}
            ran = subprocess.run([*command, "--dry-run"], env=environment, text=True, capture_output=True)
            assert "16x6144x4096 bf16" in ran.stdout, ran.stderr
            assert "%|" not in ran.stderr
        server.shutdown()


def test_a_hub_model_that_cannot_be_had(downloads):
    with pytest.raises(InputError, match=r"owner/other: .*check the name"):
        listed("owner/other")
    with without("huggingface_hub"), pytest.raises(InputError, match=r"autogemm\[models\]"):
        listed("owner/model")


def test_code_beside_a_config_is_never_run(folder, tmp_path):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    folder({"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')", "config.json": SMALL | code})
    assert "is not run" in workloads.read(tmp_path, tokens=[16]).notes[0]
    with pytest.raises(InputError, match=r"'own': transformers .* does not know it"):
        listed(folder({"config.json": SMALL | code | {"model_type": "own"}}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, {"dtype": "e4m3"}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, {"weights": "nvfp4"}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, {}),
        ("quantize_config.json", {"bits": 4, "group_size": 32}, {"weights": "int4", "group_size": 32}),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128}, {"weights": "int4", "zero_points": True}),
    ],
)
def test_a_quantization_beside_the_config(folder, name, content, fields):
    model = folder({"config.json": SMALL, name: content})
    assert listed(model)[0] == listed(model / "config.json")[0] == Problem(16, 6144, 4096, **fields)


def test_a_damaged_quantization_is_named(folder):
    with pytest.raises(InputError, match=r"quantize_config\.json, beside it: .*stops midway"):
        listed(folder({"config.json": SMALL, "quantize_config.json": '{"bits": 4'}))


@pytest.mark.filterwarnings("error:Accessing config attribute")
def test_a_pipeline_gives_its_denoiser(folder):
    model = folder({"model_index.json": {"_class_name": "FluxPipeline"}, "transformer/config.json": FLUX})
    assert set(listed(model)) >= {
        Problem(16, 768, 256, epilogue="bias"),  # q, k and v merged
        Problem(16, 1024, 256, epilogue="bias,gelu_tanh"),
        Problem(16, 256, 256 + 1024, epilogue="bias"),  # a single block's attention and MLP together
        Problem(16, 256, 4096, epilogue="bias"),  # from the text encoder
    }
    with pytest.raises(InputError, match="name its folder"):
        listed(model / "model_index.json")
    with without("diffusers"), pytest.raises(InputError, match=r"FluxTransformer2DModel.*needs diffusers"):
        listed(model)


def test_a_config_of_diffusers_that_is_no_model():
    with pytest.raises(InputError, match=r"'DDIMScheduler': .*no such model"):
        problems({"_class_name": "DDIMScheduler"}, tokens=[16])
