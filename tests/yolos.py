"""Tiny YOLOs of each task as Ultralytics exports them, and shapes for them to find."""

import contextlib
import json
import warnings

import numpy as np
import torch
from PIL import Image, ImageDraw

from boxes import COLOURS, NAMES, write

SIDE = 64
SCALE = [0.33, 0.125, 256]  # depth, width, and the most channels
EXPORTS = {
    "segment": ("yolov8n-seg", {}),
    "pose": ("yolov8n-pose", {}),
    "obb": ("yolov8n-obb", {}),
    "detect": ("yolo26n", {"nms": False}),
}
FLIPPED = [0, 2, 1]  # a triangle's tip, and its left and right corners


def export(name, folder, size=SIDE, classes=5, **options):
    """With seeded weights."""
    from ultralytics import YOLO
    from ultralytics.nn import tasks

    theirs = YOLO(f"{name}.yaml")
    layout = tasks.yaml_model_load(f"{name}.yaml") | {"scales": {"n": SCALE}, "nc": classes}
    if "v8" not in name:
        layout["scales"] = {"n": [0.5, 0.25, 512]}  # attention needs 64 channels a head
    torch.manual_seed(0)
    torch.set_num_threads(1)  # an export changes the count, and with it the statistics' last bits
    network = type(theirs.model)(layout, verbose=False)
    network.args, network.task = theirs.model.args, theirs.task
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        network.train()(torch.rand(8, 3, 2 * SIDE, 2 * SIDE))
        for key, bias in network.model[-1].named_parameters():
            if "cv2" in key and key.endswith(".2.bias") and len(bias) == 64:
                bias.copy_(-(torch.arange(64.0) % 16))  # boxes of about two cells
            if "cv3" in key and "proto" not in key and key.endswith(".2.bias"):
                bias.fill_(-2.5)
    folder.mkdir(parents=True, exist_ok=True)
    theirs.model = network.eval()
    with warnings.catch_warnings(action="ignore"), contextlib.chdir(folder):
        theirs.export(format="onnx", imgsz=size, simplify=False, **options)
    return folder / f"{name}.onnx"


def shapes(task, count, seed, width=96, height=SIDE):
    """By name: an image, and each object's label and corners. They are triangles unless rotated."""
    random, named = np.random.default_rng(seed), {}
    for number in range(count):
        image = Image.fromarray(random.integers(60, 140, (height, width, 3), np.uint8))
        objects = []
        for place in range(width // 48)[: 1 + number % 2]:
            turn = random.uniform(-1.5, 1.5) if task == "obb" else random.uniform(-0.4, 0.4)
            unit = [(0, -1), (-1, 1), (1, 1)]
            if task == "obb":
                unit = [(-1.1, -0.5), (1.1, -0.5), (1.1, 0.5), (-1.1, 0.5)]
            motion = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
            centre = 48 * place + 24 + random.uniform(-2, 2), random.uniform(24, height - 24)
            corners = (unit @ motion * random.uniform(11, 16) + centre).round(2)
            label = int(random.integers(3))
            ImageDraw.Draw(image).polygon((corners - 0.5).ravel().tolist(), COLOURS[label])
            objects.append((label, corners))
        named[f"{1000 * seed + number:04}"] = image, objects
    return named


def yolo_row(task, label, shares):
    low, high = shares.min(0), shares.max(0)
    values = shares.ravel().tolist()
    if task in ("pose", "detect"):
        values = [*(low + high) / 2, *(high - low)]
    if task == "pose":
        values += [value for point in shares for value in (*point, 2)]
    return " ".join(map(str, [label, *values])) + "\n"


def write_shapes(root, task, **splits):
    """In YOLO's layout."""
    for split, named in splits.items():
        (root / "images" / split).mkdir(parents=True, exist_ok=True)
        for name, (image, objects) in named.items():
            image.save(root / "images" / split / f"{name}.png")
            rows = [yolo_row(task, label, corners / image.size) for label, corners in objects]
            write(root / "labels" / split / f"{name}.txt", "".join(rows))
    entries = "".join(f"{split}: images/{split}\n" for split in splits) + f"names: {NAMES}\n"
    points = f"kpt_shape: [3, 3]\nflip_idx: {FLIPPED}\n" if task == "pose" else ""
    write(root / "data.yaml", entries + points)
    return root


def shapes_as_coco(named):
    """Every seventh object is a crowd, and of every fifth no keypoint is labelled."""
    from pycocotools import mask

    images, annotations = [], []
    for name, (image, objects) in named.items():
        size = {"height": image.height, "width": image.width}
        images.append({"id": int(name), "file_name": f"{name}.png", **size})
        for label, corners in objects:
            number, outline = len(annotations) + 1, [corners.ravel().tolist()]
            runs = mask.merge(mask.frPyObjects(outline, image.height, image.width))
            if number % 7 == 0 or number % 3 == 0:
                outline = runs | {"counts": runs["counts"].decode()}
            seen = number % 5 != 0 and number % 7 != 0
            annotations.append(
                {"id": number, "image_id": int(name), "category_id": label, "segmentation": outline}
                | {"bbox": [*corners.min(0), *np.ptp(corners, axis=0)]}
                | {"area": float(mask.area(runs)), "iscrowd": int(number % 7 == 0)}
                | {"keypoints": [seen * value for point in corners for value in (*point, 2)]}
                | {"num_keypoints": seen * len(corners)}
            )
    points = {"keypoints": ["tip", "left_corner", "right_corner"]}
    categories = [{"id": number, "name": name} | points for number, name in enumerate(NAMES)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def write_shapes_as_coco(root, named):
    (root / "images").mkdir(parents=True)
    for name, (image, _) in named.items():
        image.save(root / "images" / f"{name}.png")
    return write(root / "labels.json", json.dumps(shapes_as_coco(named)))
