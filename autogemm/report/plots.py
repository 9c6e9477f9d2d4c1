"""The look that the report's plots share, and the plot of a table against the size that varies."""

import io
import math

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from autogemm.cache.series import Series

INK = "#8a93a0"  # legible on a light page and on a dark one
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "autogemm", "font.size": 9, "font.family": "sans-serif"}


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
    return as_svg(figure)


def decorate(axes: Axes, across: str, up: str) -> None:
    axes.set(xlabel=across, ylabel=up)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_locator(NullLocator())
    axes.grid(color=INK, alpha=0.2, linewidth=0.6)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def as_svg(figure: Figure) -> str:
    svg = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(svg, format="svg", transparent=True, metadata=nothing)
    return svg.getvalue()[svg.getvalue().index("<svg") :]
