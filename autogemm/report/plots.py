"""The report's plots, as SVG."""

import io
import math
from collections.abc import Mapping

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from autogemm.cache.series import Series
from autogemm.kernel import ATEN
from autogemm.report import wording
from autogemm.report.summary import Roof, Summary

INK = "#8a93a0"  # legible on a light page and on a dark one
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "autogemm", "font.size": 9, "font.family": "sans-serif"}


@matplotlib.rc_context(STYLE)  # type: ignore[arg-type]
def roofline(summary: Summary, colours: Mapping[str, str], anchor: str) -> str:
    """Plots a dot for each winner above a ring for torch. A dot leads to `anchor` and its row's index."""
    results = [row.result for row in summary.rows]
    intensity = [result.problem.flops / result.problem.bytes_moved for result in results]
    ours = [result.tflops or 0 for result in results]
    torch = [rate / (result.speedup or 1) for rate, result in zip(ours, results, strict=True)]
    figure = Figure(figsize=(6.2, 3.7), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")
    _draw_roof(axes, summary.roof, min(intensity), max(intensity))
    axes.vlines(intensity, torch, ours, color=INK, linewidth=0.7)
    axes.scatter(intensity, torch, s=24, facecolors="none", edgecolors=colours[ATEN], linewidths=0.9)
    fills, links = [colours[x.family] for x in results], [f"#{anchor}{row}" for row in range(len(results))]
    axes.scatter(intensity, ours, s=28, c=fills, linewidths=0, alpha=0.9, zorder=3).set_urls(links)
    axes.set_ylim(top=2.2 * max(*summary.roof.tflops.values(), *ours))
    decorate(axes, "FLOP per byte of memory traffic", "TFLOP/s")
    return _as_svg(figure)


def _draw_roof(axes: Axes, roof: Roof, least: float, most: float) -> None:
    slope = roof.gbps / 1e3
    ridges = {kind: peak / slope for kind, peak in roof.tflops.items()}
    left, right = min(least, min(ridges.values()) / 8) / 1.6, max(most, 4 * max(ridges.values())) * 1.6
    axes.set_xlim(left, right)
    for kind, peak in roof.tflops.items():
        axes.plot([left, ridges[kind], right], [left * slope, peak, peak], color=INK, linewidth=1.2)
        label = f"{kind}: {wording.number(peak)} TFLOP/s"
        axes.annotate(label, (right, peak), (0, 4), textcoords="offset points", ha="right")
    middle = (left * min(ridges.values())) ** 0.5
    label = f"{wording.number(roof.gbps)} GB/s"
    axes.annotate(label, (middle, middle * slope), (-6, 6), textcoords="offset points", ha="right")


@matplotlib.rc_context(STYLE)  # type: ignore[arg-type]
def curve(series: Series, colour: str) -> str:
    """Plots the time at each probe, and below it the speed-up. Where torch runs the call, that is 1."""
    probes = [(probe, each.winner.is_torch) for each in series.ranges for probe in each.probes]
    sizes = [probe.size for probe, _ in probes]
    torch = [probe.torch_us or math.nan for probe, _ in probes]
    ours = [(probe.torch_us if is_torch else probe.kernel_us) or math.nan for probe, is_torch in probes]
    figure = Figure(figsize=(6.2, 4), layout="constrained")
    times, gains = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    times.loglog(sizes, torch, color=INK, linewidth=1.2, label="torch")
    times.loglog(sizes, ours, color=colour, linewidth=1.2, label="autogemm")
    times.legend(frameon=False)
    gains.plot(sizes, [theirs / us for theirs, us in zip(torch, ours, strict=True)], color=colour)
    decorate(times, "", "µs")
    decorate(gains, series.span.varies.upper(), "speed-up")
    return _as_svg(figure)


def decorate(axes: Axes, across: str, up: str) -> None:
    axes.set(xlabel=across, ylabel=up)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_locator(NullLocator())
    axes.grid(color=INK, alpha=0.2, linewidth=0.6)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _as_svg(figure: Figure) -> str:
    svg = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(svg, format="svg", transparent=True, metadata=nothing)
    return svg.getvalue()[svg.getvalue().index("<svg") :]
