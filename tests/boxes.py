"""Small detectors, detection data in each format, and pycocotools as the judge."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from support import bitflock

NAMES = ["blue", "green", "red"]
IDS = [11, 18, 73]  # ids that xView has too
COLOURS = [(40, 40, 230), (40, 230, 40), (230, 40, 40)]
ANCHORS = "8,8,12,18,18,12,20,20,28,20,30,30"


def small_cfg(classes=3, size=64, extra=""):
    """Has a depthwise layer, a shortcut, a pool, and two grids."""

    def conv(filters, size=3, stride=1, more=""):
        layout = f"filters={filters}\nsize={size}\nstride={stride}\npad=1\n{more}"
        return f"[convolutional]\nbatch_normalize=1\n{layout}\nactivation=leaky\n"

    def yolo(mask):
        last = f"[convolutional]\nfilters={3 * (5 + classes)}\nsize=1\nactivation=linear\n"
        return f"{last}[yolo]\nmask={mask}\nanchors={ANCHORS}\nclasses={classes}\n{extra}\n"

    layers = [conv(8, stride=2), conv(16, stride=2), "[maxpool]\nsize=2\nstride=2\n"]
    layers += [conv(16, more="groups=16"), conv(16, 1), "[shortcut]\nfrom=-3\n"]
    layers += [conv(32, stride=2), yolo("3,4,5"), "[route]\nlayers=-3\n[upsample]\nstride=2\n"]
    layers += ["[route]\nlayers=-1,5\n", conv(32), yolo("0,1,2")]
    return f"[net]\nwidth={size}\nheight={size}\nchannels=3\n" + "".join(layers)


def scene(random, count, width=96, height=72, cell=32):
    """Coloured rectangles on noise, each in its own cell: (label, left, top, right, bottom)."""
    pixels = random.integers(60, 140, (height, width, 3), np.uint8)
    objects = []
    for place in random.permutation((width // cell) * (height // cell))[:count].tolist():
        sides = random.integers(cell * 3 // 8, cell - 2, 2)
        corner = np.array(divmod(place, width // cell)[::-1]) * cell + random.integers(
            0, cell - sides
        )
        label, (left, top), (right, bottom) = random.integers(3), corner, corner + sides
        pixels[top:bottom, left:right] = COLOURS[label]
        objects.append(tuple(map(int, (label, left, top, right, bottom))))
    return pixels, objects


def scenes(count, seed, first=0):
    """By name. Every fifth is empty."""
    random = np.random.default_rng(seed)
    return {f"{first + i:04}": scene(random, i % 5) for i in range(count)}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_images(folder, named, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (pixels, _) in named.items():
        Image.fromarray(pixels).save(folder / f"{name}{suffix}")
    return folder


def write_yolo(folder, named):
    for name, (pixels, objects) in named.items():
        height, width = pixels.shape[:2]
        lines = [
            f"{label} {(x0 + x1) / 2 / width} {(y0 + y1) / 2 / height} "
            f"{(x1 - x0) / width} {(y1 - y0) / height}\n"
            for label, x0, y0, x1, y1 in objects
        ]
        write(folder / f"{name}.txt", "".join(lines))


def write_voc(folder, named):
    for name, (pixels, objects) in named.items():
        size = f"<size><width>{pixels.shape[1]}</width><height>{pixels.shape[0]}</height></size>"
        entries = [
            f"<object><name>{NAMES[label]}</name><bndbox>\n<xmin>{x0}</xmin><ymin>{y0}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
            for label, x0, y0, x1, y1 in objects
        ]
        write(folder / f"{name}.xml", f"<annotation>{size}\n{''.join(entries)}</annotation>")


def as_coco(named, suffix=".png"):
    """An object's sixth field marks a crowd."""
    images, annotations = [], []
    for name, (pixels, objects) in named.items():
        size = {"height": pixels.shape[0], "width": pixels.shape[1]}
        images.append({"id": int(name), "file_name": name + suffix, **size})
        for label, x0, y0, x1, y1, *crowd in objects:
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            ids = {"id": len(annotations) + 1, "image_id": int(name), "category_id": IDS[label]}
            annotations.append({**ids, **box, "iscrowd": len(crowd), "segmentation": [[0, 0, 1]]})
    categories = [{"id": number, "name": name} for number, name in zip(IDS, NAMES, strict=True)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def write_coco(path, named):
    return write(path, json.dumps(as_coco(named), indent=1))


def write_xview(path, named, suffix=".png"):
    features = [
        {
            "geometry": {"type": "Point", "coordinates": [0, 0]},
            "properties": {
                "image_id": name + suffix,
                "type_id": IDS[label],
                "bounds_imcoords": ",".join(map(str, box)),
            },
        }
        for name, (_, objects) in named.items()
        for label, *box in objects
    ]
    return write(path, json.dumps({"type": "FeatureCollection", "features": features}, indent=1))


def write_dataset(root, **splits):
    """In YOLO's layout."""
    for split, named in splits.items():
        write_images(root / "images" / split, named)
        write_yolo(root / "labels" / split, named)
    entries = "".join(f"{split}: images/{split}\n" for split in splits)
    write(root / "data.yaml", f"{entries}names: {NAMES}\n")
    return root


def detections(model, inputs, out, *settings):
    """Ours in COCO's form, at the thresholds of scoring."""
    words = ["detect.confidence=0.001", "detect.write=coco", *settings]
    bitflock("predict", model, inputs, "--out", out, *words)
    return json.loads((out / "coco.json").read_text())


def judged(truth, found, most=100):
    """AP50 and AP in percent, then both by class."""
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO(str(truth) if isinstance(truth, Path) else None)
        if not isinstance(truth, Path):
            labels.dataset = truth
            labels.createIndex()
        labels.dataset.setdefault("info", {})
        scorer = COCOeval(labels, labels.loadRes(found), "bbox")
        scorer.params.maxDets = [most]
        scorer.evaluate()
        scorer.accumulate()
    precision = 100 * scorer.eval["precision"][:, :, :, 0, 0]
    precision = precision[:, :, precision[0, 0] >= 0]
    by_class = precision[0].mean(0), precision.mean((0, 1))
    return by_class[0].mean(), by_class[1].mean(), *by_class
