"""The manual's code runs, its links lead somewhere, and it names all that is public."""

import re

import pytest
from command_line import run
from manual import PAGES, ROOT, blocks, follow, pages_with_code

import autogemm
from autogemm import device

pytest_plugins = ["compile_fixtures"]

MANUAL = "\n".join(page.read_text() for page in PAGES if page.parent.name == "docs")
VERBS = ("tune", "show", "report", "export", "import", "kernels", "cache", "env", "check-upgrade")


@pytest.mark.skipif(bool(device.gpus()), reason="tests/gpu runs the manual")
@pytest.mark.parametrize("page", pages_with_code(""))
def test_a_page_runs_and_prints_what_it_shows(page, fresh_compiler, tmp_path, monkeypatch):
    follow(page, "cpu", tmp_path, monkeypatch)


def test_every_block_is_of_a_kind_that_is_run():
    code = {(language, mark) for language in ("python", "sh") for mark in ("", "gpu")}
    output = {("text", mark) for mark in ("", "cpu", "sample")}
    assert {block[:2] for page in PAGES for block in blocks(page)} <= code | output


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_pages_that_the_source_names_exist():
    source = "\n".join(file.read_text() for file in ROOT.glob("autogemm/**/*.py"))
    named = {ROOT / name for name in re.findall(r"docs/[\w-]+\.md", source)}
    assert named and named <= set(PAGES)


def test_public_names_verbs_and_settings_are_in_the_manual():
    settings = re.findall(r"AUTOGEMM_[A-Z_]+", (ROOT / "autogemm/settings.py").read_text())
    names = {*autogemm.__all__, *VERBS, *settings} - {"__version__"}
    assert not {name for name in names if not re.search(rf"[`.]{name}\b", MANUAL)}


def test_the_manuals_flags_exist():
    helps = [run(verb, "--help").out for verb in VERBS]
    scripts = [file.read_text() for file in ROOT.glob("benchmarks/*.py")]
    flags = re.compile(r"(?<![\w-])--[a-z][\w-]*")
    of_vllm_and_ray = {"--additional-config", "--address", "--num-cpus", "--num-gpus"}
    assert set(flags.findall(MANUAL)) - set(flags.findall("\n".join(helps + scripts))) <= of_vllm_and_ray
