"""The manual's code on a GPU, each page from an empty cache. test_vllm_gpu.py has vLLM's page."""

import pytest
import torch
from manual import follow, pages_with_code

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("page", [page for page in pages_with_code("", "gpu") if page.id != "vllm"])
def test_a_page_runs_and_prints_what_it_shows(page, as_a_user, tmp_path, monkeypatch):
    torch.compiler.reset()
    follow(page, "gpu", tmp_path, monkeypatch)
