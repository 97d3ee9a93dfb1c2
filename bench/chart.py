"""Draws docs/speed.svg from what training_speed.py measured last."""

import json
import math

from matplotlib import pyplot

from running import BUILD

FLOAT = "PyTorch float"
COLUMNS = 5


def colour_of(name: str) -> str:
    if name.startswith("bitflock"):
        return "#1b6ca8"
    return "#d98e32" if "QAT" in name else "#8a8a8a"


def main() -> None:
    medians = json.loads((BUILD / "training-speed.json").read_text())
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9})
    rows = math.ceil(len(medians) / COLUMNS)
    figure, panels = pyplot.subplots(
        rows,
        COLUMNS,
        sharex=True,
        sharey=True,
        squeeze=False,
        figsize=(12, 4 * rows),
        layout="tight",
    )
    for panel, (model, speeds) in zip(panels.flat, medians.items(), strict=False):
        ratios = [speed / speeds[FLOAT] for speed in speeds.values()]
        bars = panel.barh(list(speeds), ratios, color=[colour_of(name) for name in speeds])
        panel.bar_label(bars, fmt="%.1f", padding=2)
        panel.set_title(model)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.supxlabel(f"images a second, as a multiple of {FLOAT}'s")
    bare = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(BUILD.parent / "docs" / "speed.svg", metadata=bare)


if __name__ == "__main__":
    main()
