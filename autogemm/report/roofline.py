"""The roofline plot, as SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from autogemm import device, dtypes
from autogemm.kernel import ATEN
from autogemm.report import wording
from autogemm.report.plots import INK, STYLE, as_svg, decorate
from autogemm.report.summary import Summary
from autogemm.tuning.cost import tensor_rate


@dataclass(frozen=True)
class Roof:
    gbps: float
    tflops: Mapping[str, float]  # for each kind of arithmetic
    is_rated: bool  # by the GPU's clocks; if not, these are the highest rates among the results


def roof(summary: Summary) -> Roof:
    """A result does not hold its GPU's ratings, so they are known only where such a GPU is present."""
    gpu = next((gpu for gpu in device.gpus() if gpu.model == summary.model), None)
    results = [row.result for row in summary.rows]
    peaks: dict[str, float] = {}
    for result in results:
        dtype = result.problem.dtype
        kind = "16-bit" if dtype in dtypes.HALF else "8-bit" if dtypes.size(dtype) == 1 else dtype
        rated = gpu and tensor_rate(result.problem, gpu) * gpu.sm_count * gpu.clock_ghz / 1e3
        peaks[kind] = max(peaks.get(kind, 0), rated or result.tflops or 0)
    return Roof(gpu.bandwidth_gbs if gpu else max(r.gbps or 0 for r in results), peaks, gpu is not None)


def plot(summary: Summary, roof: Roof, colours: Mapping[str, str], links: Sequence[str]) -> str:
    """A dot for each winner, which leads to its link, above a ring for torch."""
    results = [row.result for row in summary.rows]
    intensity = [result.problem.flops / result.problem.bytes_moved for result in results]
    ours = [result.tflops or 0 for result in results]
    torch = [rate / (result.speedup or 1) for rate, result in zip(ours, results, strict=True)]
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(6.2, 3.7), layout="constrained")
        axes = figure.add_subplot(xscale="log", yscale="log")
        _draw_roof(axes, roof, min(intensity), max(intensity))
        axes.vlines(intensity, torch, ours, color=INK, linewidth=0.7)
        axes.scatter(intensity, torch, s=24, facecolors="none", edgecolors=colours[ATEN], linewidths=0.9)
        fills = [colours[result.family] for result in results]
        axes.scatter(intensity, ours, s=28, c=fills, linewidths=0, alpha=0.9, zorder=3).set_urls(links)
        axes.set_ylim(top=2.2 * max(*roof.tflops.values(), *ours))
        decorate(axes, "FLOP per byte of memory traffic", "TFLOP/s")
        return as_svg(figure)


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
