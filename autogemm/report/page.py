"""Renders the page. Every text is escaped: names may come from a bundle or a user's file."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from autogemm.kernel import ATEN
from autogemm.report import plots, wording
from autogemm.report.summary import Summary
from autogemm.templates import environment
from autogemm.version import VERSION

_COLOURS = {"hopper": "#1a9e77", "cutlass": "#3f7fe0", "triton": "#e0912a", ATEN: "#8a93a0"}
_SPARE_COLOURS = ("#b069d8", "#de5f8b", "#2fb1c7")


def render(summaries: Sequence[Summary], workload: Sequence[str] = ()) -> str:
    """`workload` names what the counts were read from."""
    results = [row.result for summary in summaries for row in summary.rows]
    families = {trial.family for result in results for trial in (*result.finalists, *result.trials)}
    colours = {family: colour for family, colour in _COLOURS.items() if family in families}
    colours |= dict(zip(sorted(families - set(colours)), itertools.cycle(_SPARE_COLOURS)))
    filters = {"number": wording.number, "duration": wording.duration, "of": wording.count, "ticks": _ticks}
    names = {"plots": plots, "wording": wording, "ATEN": ATEN, "VERSION": VERSION}
    ours = _COLOURS["hopper"]
    page = environment(Path(__file__).parent, is_html=True, **filters).get_template("page.html.j2")
    return page.render(names, summaries=summaries, workload=workload, colours=colours, ours=ours)


def _ticks(shares: Iterable[float]) -> str:
    """One SVG path of upright strokes along 0 to 200, which keeps a page of thousands of rows light."""
    return "".join(f"M{x} 4v10" for x in sorted({round(200 * share) for share in shares}))
