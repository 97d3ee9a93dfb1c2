"""A YOLO's boxes on COCO images, and their AP by pycocotools, without any code of ours."""

import contextlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from runtimes import Array, Session
from torchvision.ops import batched_nms

SIDE = 640
GROUPS = 12


def letterboxed(file: Path) -> tuple[Array, float, Array]:
    """The input, its scale, and where the image starts in it."""
    image = Image.open(file).convert("RGB")
    scale = SIDE / max(image.size)
    size = round(image.width * scale), round(image.height * scale)
    corner = (SIDE - size[0]) // 2, (SIDE - size[1]) // 2
    canvas = Image.new("RGB", (SIDE, SIDE), (114,) * 3)
    canvas.paste(image.resize(size, Image.Resampling.BILINEAR), corner)
    pixels = np.asarray(canvas, np.float32).transpose(2, 0, 1)[None] / 255
    return np.ascontiguousarray(pixels), scale, np.array(corner)


def detections(output: Array) -> tuple[Array, Array, Array]:
    """Corners, scores and classes: every class over 0.001, NMS at 0.7, and 300 boxes."""
    rows = output[0]
    if rows.shape[1] == 6:  # end to end
        return rows[:, :4], rows[:, 4], rows[:, 5].astype(int)
    has_objectness = rows.shape[1] == 85
    rows = rows if has_objectness else rows.T
    scores = rows[:, 5:] * rows[:, 4:5] if has_objectness else rows[:, 4:84]
    places, classes = np.nonzero(scores > 0.001)
    centres, sizes, kept = rows[places, :2], rows[places, 2:4], scores[places, classes]
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)
    best = batched_nms(*map(torch.from_numpy, (corners, kept, classes)), 0.7)[:300].numpy()
    return corners[best], kept[best], classes[best]


class Scoring:
    def __init__(self, splits: Sequence[tuple[Path, str]]) -> None:
        """Each split is a folder in COCO's layout, and a name such as val2017."""
        self.files: list[Path] = []
        images: list[dict[str, int]] = []
        objects: list[dict[str, Any]] = []
        for folder, split in splits:
            labels = json.loads((folder / f"annotations/instances_{split}.json").read_text())
            numbers = {}
            for image in labels["images"]:
                numbers[image["id"]] = len(self.files)
                images.append({"id": len(self.files)})
                self.files.append(folder / "images" / split / image["file_name"])
            for one in labels["annotations"]:
                objects.append(one | {"id": len(objects) + 1, "image_id": numbers[one["image_id"]]})
        self.categories = sorted(category["id"] for category in labels["categories"])
        self.truth = COCO()
        self.truth.dataset = labels | {"images": images, "annotations": objects}
        with contextlib.redirect_stdout(io.StringIO()):
            self.truth.createIndex()

    def found_by(self, session: Session) -> list[dict[str, Any]]:
        found = []
        for number, file in enumerate(self.files):
            pixels, scale, corner = letterboxed(file)
            for box, score, label in zip(*detections(session(pixels)[0]), strict=True):
                start, end = (box.reshape(2, 2) - corner).clip(0, SIDE - 2 * corner) / scale
                entry = {"bbox": [*start, *(end - start)], "score": float(score)}
                found.append(entry | {"image_id": number, "category_id": self.categories[label]})
        return found

    def precisions(self, session: Session) -> Array:
        return self.precisions_of(self.found_by(session))

    def precisions_of(self, found: list[dict[str, Any]]) -> Array:
        """The AP in percent of all images, and then without each group of them."""
        with contextlib.redirect_stdout(io.StringIO()):
            judge = COCOeval(self.truth, self.truth.loadRes(found), "bbox")
            judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [100]
            judge.evaluate()
            everything, figures = judge.evalImgs, []
            for group in range(-1, GROUPS):
                judge.evalImgs = [
                    one if one and one["image_id"] % GROUPS != group else None for one in everything
                ]
                judge.accumulate()
                precision = judge.eval["precision"]
                figures.append(100 * precision[precision >= 0].mean())
        return np.array(figures)


def jackknife_error(changes: Array) -> float:
    """The standard error of the first, from those that follow."""
    return float(np.std(changes[1:]) * np.sqrt(GROUPS - 1))
