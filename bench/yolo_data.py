"""Labelled images in YOLO's layout: generated shapes for each task, and real sets rewritten."""

import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageDraw
from runtimes import Array

# The right half of each outline, from its tip.
FORMS = {
    "triangle": [(0, -1), (1, 1)],
    "house": [(0, -1), (1, -0.2), (1, 1)],
    "arrow": [(0, -1), (1, 0.1), (0.4, 0.1), (0.4, 1)],
    "kite": [(0, -1), (1, 0.4), (0, 1)],
    "dart": [(0, -1), (1, 1), (0, 0.3)],
    "cross": [(0.35, -1), (0.35, -0.35), (1, -0.35), (1, 0.35), (0.35, 0.35), (0.35, 1)],
}
HUES = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 80, 230), "white": (235,) * 3}
KEYPOINTS = [(0, -1), (-0.5, 0.3), (0.5, 0.3)]
FRAME = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
SIDE = 160


def write_split(root: Path, split: str, name: str, rows: Iterable[Sequence[float]]) -> Path:
    """Writes one image's labels, and returns the image's folder."""
    for kind in ("images", "labels"):
        (root / kind / split).mkdir(parents=True, exist_ok=True)
    text = "".join(" ".join(f"{value:.6g}" for value in row) + "\n" for row in rows)
    (root / "labels" / split / f"{name}.txt").write_text(text)
    return root / "images" / split


def describe(root: Path, names: Sequence[str], **more: object) -> Path:
    entries = {"train": "images/train", "val": "images/val", "names": list(names), **more}
    (root / "data.yaml").write_text(json.dumps(entries))
    return root / "data.yaml"


def box_of(points: Array) -> list[float]:
    return [*(points.min(0) + points.max(0)) / 2, *np.ptp(points, axis=0)]


def scene(task: str, random: np.random.Generator) -> tuple[Image.Image, list[list[float]]]:
    """Up to six shapes of 10 to 90 pixels on a mottled ground. Boxes have a class for each form
    and hue, and the other tasks one for each form."""
    ground = Image.fromarray(random.integers(50, 170, (8, 8, 3), np.uint8))
    image = ground.resize((4 * SIDE, 4 * SIDE), Image.Resampling.BICUBIC)
    rows = []
    taken: list[tuple[Array, float]] = []
    for _ in range(random.integers(2, 7)):
        radius = np.exp(random.uniform(np.log(6 if task == "detect" else 12), np.log(45))) / SIDE
        centre = random.uniform(1.3 * radius, 1 - 1.3 * radius, 2)
        if any(np.hypot(*(centre - other)) < radius + reach for other, reach in taken):
            continue
        taken.append((centre, radius))
        turn = random.uniform(-1, 1) * (np.pi if task == "obb" else 0.5)
        motion = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        motion *= radius * np.array([[random.uniform(0.5, 0.8)], [1]])
        form, hue = random.integers(len(FORMS)), random.integers(len(HUES))
        half = np.array([*FORMS.values()][form], float)
        outline = np.concatenate([half, half[::-1] * (-1, 1)]) @ motion + centre
        corners = (4 * SIDE * outline).ravel().tolist()
        ImageDraw.Draw(image).polygon(corners, [*HUES.values()][hue])
        points = [value for point in KEYPOINTS @ motion + centre for value in (*point, 2)]
        rows.append(
            {
                "detect": [form * len(HUES) + hue, *box_of(outline)],
                "segment": [form, *outline.ravel()],
                "pose": [form, *box_of(outline), *points],
                "obb": [form, *(FRAME @ motion + centre).ravel()],
            }[task]
        )
    return image.reduce(4), rows


def generated(task: str, root: Path) -> Path:
    random = np.random.default_rng(0)
    for split, count in (("train", 480), ("val", 200)):
        for number in range(count):
            image, rows = scene(task, random)
            image.save(write_split(root, split, str(number), rows) / f"{number}.png")
    names = [f"{hue} {form}" for form in FORMS for hue in HUES] if task == "detect" else [*FORMS]
    points = {"kpt_shape": [3, 3], "flip_idx": [0, 2, 1]} if task == "pose" else {}
    return describe(root, names, **points)


def bccd(source: Path, root: Path) -> Path:
    names = ["Platelets", "RBC", "WBC"]
    for split in ("train", "val"):
        for name in (source / f"ImageSets/Main/{split}.txt").read_text().split():
            rows = []
            for one in ElementTree.parse(source / f"Annotations/{name}.xml").iter("object"):
                edges = [one.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
                box = box_of(np.array(edges, float).reshape(2, 2) / (640, 480))
                if min(box[2:]) > 0:
                    rows.append([names.index(one.findtext("name", "")), *box])
            shutil.copy(source / f"JPEGImages/{name}.jpg", write_split(root, split, name, rows))
    return describe(root, names)


def tiny_coco(source: Path, task: str, root: Path, training: Path) -> Path:
    """Both of its splits are scored, and `training` has other images. YOLO's form cannot hold a
    crowd, nor a mask in several parts: those keep their largest."""
    kind = "person_keypoints" if task == "pose" else "instances"
    for split in ("train2017", "val2017"):
        labels = json.loads((source / f"annotations/{kind}_{split}.json").read_text())
        classes = sorted(labels["categories"], key=lambda category: category["id"])
        numbers = {category["id"]: number for number, category in enumerate(classes)}
        for image in labels["images"]:
            rows, size = [], np.array([image["width"], image["height"]])
            for one in labels["annotations"]:
                if one["image_id"] != image["id"] or one["iscrowd"]:
                    continue
                values = [*(np.reshape(max(one["segmentation"], key=len), (-1, 2)) / size).ravel()]
                if task == "pose":
                    points = np.reshape(one["keypoints"], (-1, 3)) / (*size, 1)
                    box = box_of(np.reshape(one["bbox"], (2, 2)).cumsum(0) / size)
                    values = [*box, *points.ravel()]
                if one.get("num_keypoints") != 0:
                    rows.append([numbers[one["category_id"]], *values])
            file = source / "images" / split / image["file_name"]
            shutil.copy(file, write_split(root, "val", file.stem, rows))
    shutil.copytree(training, root / "images/train", dirs_exist_ok=True)
    more = {"kpt_shape": [17, 3]} if task == "pose" else {}
    return describe(root, [category["name"] for category in classes], **more)
