"""Draws the speed-ups in the JSON of suite.py."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.figures.read_text())
    classes: dict[str, list[float]] = {}
    for shape in report["shapes"]:
        classes.setdefault(shape["class"], []).append(shape["speedup"])

    figure, axes = plt.subplots(figsize=(8, 0.32 * len(classes) + 1.3), layout="constrained")
    for row, speedups in enumerate(classes.values()):
        mean = statistics.geometric_mean(speedups)
        axes.barh(row, mean - 1, left=1, height=0.6, color="#c6dbef", label="geometric mean" * (row == 0))
        axes.plot(speedups, [row] * len(speedups), "o", color="#08519c", ms=4, label="a shape" * (row == 0))
        axes.annotate(f"{mean:.2f}×", (1.01, row), xycoords=axes.get_yaxis_transform(), va="center")
    ticks = (1, 1.25, 1.5, 2, 3, 5, 8)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(classes)), list(classes))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    has_peers = any("compile" in shape["time_us"] for shape in report["shapes"])
    note = "\n(for fused shapes, over the fastest of eager and compiled)" * has_peers
    axes.set_xlabel(f"speed-up over eager torch {report['torch']}, {report['gpu']}{note}")
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
