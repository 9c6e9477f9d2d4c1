"""autogemm report"""

from pathlib import Path
from typing import Annotated

from autogemm import cache
from autogemm.cli import inputs, options, output
from autogemm.cli.options import argument, option
from autogemm.errors import AutogemmError
from autogemm.report import wording
from autogemm.report.summary import summarise

DEFAULT_FILE = Path("autogemm-report.html")


def report(
    what: Annotated[
        list[str] | None,
        argument("MxNxK|FILE", "The workload, as given to tune. Default: every stored result, once each."),
    ] = None,
    file: Annotated[
        Path, option("--output FILE", f"The page to write. Default: {DEFAULT_FILE}.")
    ] = DEFAULT_FILE,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    weights: options.Weights = None,
    group_size: options.GroupSize = None,
    activations: options.Activations = None,
    tokens: options.Tokens = None,
    tp: options.Tp = None,
) -> None:
    """Write the results as one self-contained HTML page.

    Given a workload, it shows the results that serve it, weighted by their counts. A gain within the noise
    counts as none, and a problem that a table serves counts with the times of the nearest race. The roofline
    is the GPU's rating if that model is present, and otherwise the best rates among the results.
    """
    flags = {"dtype": dtype, "layout": layout, "weights": weights, "group_size": group_size}
    flags |= {"activations": activations}
    given = inputs.read(what or (), tokens, tp, flags)

    from autogemm.report.page import render  # only here, since matplotlib is slow to import

    summaries = summarise(given.counts if what else None, given.spans)
    if not summaries:
        none = "no measured result for this workload" if what else "no measured result"
        raise AutogemmError(f"{cache.root()} holds {none}; run autogemm tune on a GPU first")
    output.save(file, render(summaries, [Path(name).name for name in what or ()]).encode(errors="replace"))
    shown = sum(len(summary.rows) + len(summary.tables) for summary in summaries)
    output.line(f"Wrote {file}: {wording.count(shown, 'result')}")
