"""The look that the report's plots share."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

INK = "#8a93a0"  # legible on a light page and on a dark one
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "autogemm", "font.size": 9, "font.family": "sans-serif"}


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
