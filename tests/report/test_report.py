import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from command_line import GPU, failed_trial, made_up_result, made_up_trial, run

from autogemm import Problem, device
from autogemm.cache.lookup import lookup
from autogemm.report.summary import Roof, summarise

pytestmark = pytest.mark.usefixtures("empty_cache")

SMALL = Problem(16, 4096, 4096)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.ids, self.text = [], [], set(), ""
        self.feed(path.read_text())
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        self.ids.add(dict(attributes).get("id"))

    def handle_data(self, data):
        self.text += f" {data}"


@pytest.fixture
def results():
    made_up_result(SMALL, 20.0, made_up_trial("a", 10.0), made_up_trial("b", 40.0, "triton"))
    made_up_result(SMALL.with_m(64), 20.0, made_up_trial("c", 19.99))
    made_up_result(SMALL.with_m(4096), 200.0, made_up_trial("d", 250.0), failed_trial("e", "hang", "spun"))


def test_the_totals_follow_the_workload(results, tmp_path):
    workload = tmp_path / "shapes.csv"
    workload.write_text("m,n,k,count\n16,4096,4096,90\n20,4096,4096,10\n64,4096,4096,50\n8,8,8,1\n")
    assert run("report", workload, "--output", tmp_path / "page.html").status == 0
    text = Page(tmp_path / "page.html").text
    assert "Time saved 33.3% 1.00 ms of 3.00 ms, over the workload" in text
    assert "Mean speed-up 1.41×" in text and "Faster than torch 1 of 2" in text
    assert "serves them: 1 problem" in text and "in no total: 1 problem" in text


def test_problems_are_matched_as_calls_are(results):
    for m in (1, 7, 8, 31, 32, 33, 128, 129, 2048, 8193):
        served = [row.result for summary in summarise({SMALL.with_m(m): 1}) for row in summary.rows]
        assert served == list(filter(None, [lookup(GPU.model, SMALL.with_m(m)).result]))


def test_the_spread_is_relative_to_the_winner(results):
    won, _, lost = (row.spread for row in summarise()[0].rows)
    assert won == {"hopper": [1], "triton": [0.25], "aten": [0.5]}
    assert lost == {"hopper": [0.8], "aten": [1]}


def test_the_roof_is_rated_only_where_the_gpu_is_known(results, monkeypatch):
    (summary,) = summarise()
    monkeypatch.setattr(device, "gpus", lambda: ())
    assert summary.roof.gbps == summary.rows[0].result.gbps
    monkeypatch.setattr(device, "gpus", lambda: (replace(GPU, index=0),))
    assert summarise()[0].roof == Roof(3352, {"16-bit": pytest.approx(1070, abs=1)}, True)


def test_the_page_stands_alone_and_names_stay_text(results, tmp_path):
    name = '"><b>&amp;<img src=x>'
    odd = replace(device.REFERENCE["sm_80"], name=name)
    made_up_result(
        Problem(8, 8, 8, dtype="int8"), 2.0, made_up_trial(name, 1.0, name), gpu=odd, templates="old"
    )
    assert "4 results" in run("report", "--output", tmp_path / "page.html").out
    page = Page(tmp_path / "page.html")
    assert page.tags.count("section") == 2 and not {"script", "img", "link"} & set(page.tags)
    assert len(page.links) >= 4 and all(link[0] == "#" and link[1:] in page.ids for link in page.links)
    assert not re.search(r"@import|url\((?!#)", (tmp_path / "page.html").read_text())
    assert (
        f"GEMMs on {name}" in page.text and "still serving: 1 result" in page.text and "hang 1." in page.text
    )


def test_a_page_where_torch_always_won(tmp_path):
    made_up_result(SMALL, 20.0)
    assert run("report", "--output", tmp_path / "page.html").status == 0
    assert "Time saved 0.0%" in Page(tmp_path / "page.html").text


def test_no_results_give_no_page(tmp_path):
    assert run("report", "--output", tmp_path / "page.html").refused(1, "no measured result")
    assert not (tmp_path / "page.html").exists()
