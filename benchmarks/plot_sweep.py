"""Draws the JSON of sweep.py: the dynamic graph's speed-up against M."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from autogemm.report.plots import INK, decorate

TITLES = {"": "Plain", "bias,gelu": "With bias and GELU"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    report, figure = json.loads(options.json.read_bytes()), Figure(figsize=(10, 3.4), layout="constrained")
    epilogues = dict.fromkeys(curve["epilogue"] for curve in report["curves"])
    (row,) = figure.subplots(1, len(epilogues), sharey=True, squeeze=False)
    for axes, epilogue in zip(row, epilogues, strict=True):
        axes.axhline(1, color=INK)
        for curve in (curve for curve in report["curves"] if curve["epilogue"] == epilogue):
            sizes, gains = zip(*((point["m"], point["graph"]) for point in curve["points"]), strict=True)
            axes.semilogx(sizes, gains, ".-", linewidth=0.7, label=f"N = {curve['n']}, K = {curve['k']}")
        axes.set_title(TITLES[epilogue])
        decorate(axes, "M", "" if epilogue else f"over eager torch, {report['gpu']}")
    figure.axes[0].legend(frameon=False)
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
