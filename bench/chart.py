"""Draws docs/speed.svg from the tables in docs/performance.md."""

import math
import re

from matplotlib import pyplot

from running import BUILD

FLOAT = "PyTorch float"
COLUMNS = 6


def colour_of(name: str) -> str:
    if name.startswith("bitflock"):
        return "#1b6ca8"
    return "#d98e32" if "QAT" in name else "#8a8a8a"


def median_speeds() -> dict[str, dict[str, float]]:
    """By model and contender."""
    text = (BUILD.parent / "docs" / "performance.md").read_text()
    medians: dict[str, dict[str, float]] = {}
    for table in re.findall(r"^\| Images a second; peak MiB .*?\n\n", text, re.M | re.S):
        head, _, *rows = (line.strip("| ").split(" | ") for line in table.strip().splitlines())
        for name, *cells in rows:
            for model, cell in zip(head[1:], cells, strict=True):
                if ";" in cell:
                    medians.setdefault(model, {})[name] = float(cell.split()[0])
    return medians


def main() -> None:
    medians = median_speeds()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9})
    rows = math.ceil(len(medians) / COLUMNS)
    figure, panels = pyplot.subplots(
        rows,
        COLUMNS,
        sharex=True,
        sharey="row",
        squeeze=False,
        figsize=(13, 3.5 * rows),
        layout="tight",
    )
    for panel, (model, speeds) in zip(panels.flat, medians.items(), strict=False):
        ratios = [speed / speeds[FLOAT] for speed in speeds.values()]
        bars = panel.barh(list(speeds), ratios, color=[colour_of(name) for name in speeds])
        panel.bar_label(bars, fmt="%.1f", padding=2)
        panel.set_title(model)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    for row in panels:
        row[0].invert_yaxis()
    for panel in panels.flat[len(medians) :]:
        panel.set_axis_off()
    figure.supxlabel(f"images a second, as a multiple of {FLOAT}'s")
    bare = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(BUILD.parent / "docs" / "speed.svg", metadata=bare)


if __name__ == "__main__":
    main()
