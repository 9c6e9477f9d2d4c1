"""A table's time against the size that varies, beside torch's, as SVG."""

import matplotlib
from matplotlib.figure import Figure

from autogemm.cache.tables import Table
from autogemm.report import plots


def plot(table: Table, colour: str) -> str:
    """Above, the time at each probe; below, the speed-up. Where torch runs the call, that is 1."""
    probes = [(each, probe) for each in table.ranges for probe in each.probes]
    sizes, torch = (
        [probe.size for _, probe in probes],
        [probe.torch_us or float("nan") for _, probe in probes],
    )
    ours = [(probe.kernel_us if each.kernel else probe.torch_us) or float("nan") for each, probe in probes]
    with matplotlib.rc_context(plots.STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(6.2, 4), layout="constrained")
        times, gains = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        times.loglog(sizes, torch, color=plots.INK, linewidth=1.2, label="torch")
        times.loglog(sizes, ours, color=colour, linewidth=1.2, label="autogemm")
        times.legend(frameon=False)
        gains.plot(sizes, [theirs / us for theirs, us in zip(torch, ours, strict=True)], color=colour)
        plots.decorate(times, "", "µs")
        plots.decorate(gains, table.varies.upper(), "speed-up")
        return plots.as_svg(figure)
