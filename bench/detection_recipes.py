"""The recipes whose own data is too large to have here: yolov7-tensorrt.yaml on YOLOv5n, and
xview.yaml on blood cells that are pasted small into large images."""

import argparse
import json
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import yolo_data
from PIL import Image

from ours import check
from running import PROGRAM

RECIPES = Path(__file__).resolve().parent.parent / "recipes"
SIDE, PATCH = 2600, np.array([160, 120])  # cells are then 10 to 50 pixels wide


def scene(
    cells: list[Path], ground: Path, file: Path, random: np.random.Generator
) -> list[dict[str, Any]]:
    """Writes an enlarged photograph with patches on half of a grid, and returns xView's labels."""
    image, features = Image.open(ground).convert("RGB").resize((SIDE, SIDE)), []
    for place in np.ndindex(*SIDE // PATCH):
        if random.random() < 0.5:
            continue
        source, corner = cells[random.integers(len(cells))], PATCH * place
        image.paste(Image.open(source).reduce(4), (*corner.tolist(),))
        labels = source.parents[2] / "labels" / source.parent.name / f"{source.stem}.txt"
        for label, *box in np.loadtxt(labels, ndmin=2):
            centre, size = np.reshape(box, (2, 2)) * PATCH
            edges = np.rint([corner + centre - size / 2, corner + centre + size / 2]).astype(int)
            own = {"image_id": file.name, "type_id": 11 + int(label)}
            features.append(
                {"properties": own | {"bounds_imcoords": ",".join(map(str, edges.flat))}}
            )
    tifffile.imwrite(file, np.asarray(image), tile=(256, 256))
    return features


def stand_in(out: Path) -> Path:
    random, root = np.random.default_rng(0), out / "overhead"
    cells = yolo_data.bccd(out / "bccd", out / "cells").parent
    grounds = iter(sorted(out.glob("coco/images/train2017/*")))
    for split, numbers in (("train", range(4)), ("val", range(4, 5))):
        (root / split).mkdir(parents=True, exist_ok=True)
        own, features = sorted(cells.glob(f"images/{split}/*")), []
        for number in numbers:
            features += scene(own, next(grounds), root / split / f"{number}.tif", random)
        (root / split / "labels.geojson").write_text(json.dumps({"features": features}))
    return root


def summary_of(recipe: str, model: object, data: Path, out: Path, settings: list[str]) -> Any:
    words = [PROGRAM, "run", RECIPES / recipe, "--model", model, "--data", data, "--out", out]
    subprocess.run(list(map(str, [*words, "--force", *settings])), check=True)
    return json.loads((out / "summary.json").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder of the data's archives and models")
    parser.add_argument("recipe", choices=["yolov7-tensorrt", "xview"])
    parser.add_argument("settings", nargs="*", help="in place of the recipe's")
    parser.add_argument("--model", default="zoo:yolov3", help="for xview")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    out, recipe = options.out, f"{options.recipe}.yaml"
    for archive in ("bccd", "coco"):
        with tarfile.open(options.shared / f"detection/{archive}.tar") as opened:
            opened.extractall(out)
    if options.recipe == "xview":
        summary = summary_of(recipe, options.model, stand_in(out), out / "run", options.settings)
        return int(not check("AP50", summary["metrics"]["ap50"], least=50))
    model = options.shared / "models/yolo/yolov5n.onnx"
    summary = summary_of(recipe, model, out / "coco", out / "run", options.settings)
    return int(not check("AP in int8", summary["metrics"]["ap"], summary["baseline"]["ap"] - 1))


if __name__ == "__main__":
    sys.exit(main())
