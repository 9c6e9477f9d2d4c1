"""A table's time against the size that varies, beside torch's, as SVG."""

import matplotlib
from matplotlib.figure import Figure

from autogemm.cache.series import Series
from autogemm.report import plots


def plot(series: Series, colour: str) -> str:
    """Plots the time at each probe, and below it the speed-up. Where torch runs the call, that is 1."""
    probes = [(each, probe) for each in series.ranges for probe in each.probes]
    sizes, torch = (
        [probe.size for _, probe in probes],
        [probe.torch_us or float("nan") for _, probe in probes],
    )
    ours = [
        (probe.torch_us if each.winner.is_torch else probe.kernel_us) or float("nan")
        for each, probe in probes
    ]
    with matplotlib.rc_context(plots.STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(6.2, 4), layout="constrained")
        times, gains = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        times.loglog(sizes, torch, color=plots.INK, linewidth=1.2, label="torch")
        times.loglog(sizes, ours, color=colour, linewidth=1.2, label="autogemm")
        times.legend(frameon=False)
        gains.plot(sizes, [theirs / us for theirs, us in zip(torch, ours, strict=True)], color=colour)
        plots.decorate(times, "", "µs")
        plots.decorate(gains, series.span.varies.upper(), "speed-up")
        return plots.as_svg(figure)
