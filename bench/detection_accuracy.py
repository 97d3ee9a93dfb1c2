"""Detectors on real images: Yolo-Fastest on COCO, BCCD and a large TIFF, and FastestDet.

Its argument is the folder of test data that docs/development.md describes.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import numpy.typing as npt
import onnx
import onnxruntime
import tifffile
import torch
from onnxruntime import quantization
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import batched_nms, box_convert

from ours import check, output_and_mebibytes

Array = npt.NDArray[np.float32]
Records = list[dict[str, Any]]
RECIPES = Path(__file__).resolve().parent.parent / "recipes"
CELLS = {"Platelets": 11, "RBC": 12, "WBC": 13}  # as xView's ids
FOR_SCORING = ["detect.confidence=0.001"]


def run(*words: object) -> str:
    return output_and_mebibytes([str(word) for word in words])[0]


def ap50(labels: COCO, found: Records, most: int = 100) -> float:
    labels.dataset.setdefault("info", {})
    scorer = COCOeval(labels, labels.loadRes(found), "bbox")
    scorer.params.maxDets, scorer.params.iouThrs = [most], [0.5]
    scorer.evaluate()
    scorer.accumulate()
    precision = scorer.eval["precision"][0, :, :, 0, 0]
    return float(100 * precision[precision >= 0].mean())


def on_coco(cfg: Path, folder: Path) -> list[bool]:
    ours = json.loads(run("eval", cfg, "--data", folder / "coco", "data.resize=stretch", "--json"))
    run(
        "predict",
        cfg,
        folder / "coco/images/val2017",
        "--out",
        folder / "found",
        "data.resize=stretch",
        *FOR_SCORING,
    )
    labels = COCO(folder / "coco/annotations/instances_val2017.json")
    theirs = ap50(labels, json.loads((folder / "found/coco.json").read_text()))
    return [
        check("Yolo-Fastest on COCO, AP50", ours["ap50"], least=32.2),
        check("its distance from pycocotools'", abs(ours["ap50"] - theirs), most=0.01),
    ]


def on_bccd(cfg: Path, folder: Path) -> list[bool]:
    run(
        "run",
        RECIPES / "bccd.yaml",
        "--model",
        cfg,
        "--data",
        folder / "bccd",
        "--out",
        folder / "cells",
    )
    stages = json.loads((folder / "cells/summary.json").read_text())["stages"]
    exact, rounded = (stage["metrics"]["ap50"] for stage in stages)
    return [check("BCCD, AP50", exact, least=80), check("after qat", rounded, least=exact - 1)]


def assemble(bccd: Path, split: str, folder: Path) -> dict[str, tuple[int, int]]:
    """A 4,000 x 4,000 TIFF of 48 images, with xView's labels. Returns their corners."""
    names = (bccd / f"ImageSets/Main/{split}.txt").read_text().split()[:48]
    corners = {name: (i % 6 * 640, i // 6 * 480) for i, name in enumerate(names)}
    pixels, features = np.full((4000, 4000, 3), 114, np.uint8), []
    for name, (x, y) in corners.items():
        pixels[y : y + 480, x : x + 640] = np.asarray(Image.open(bccd / f"JPEGImages/{name}.jpg"))
        for cell in ElementTree.parse(bccd / f"Annotations/{name}.xml").iter("object"):
            edges = [
                int(cell.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax")
            ]
            bounds = ",".join(map(str, np.add(edges, [x, y, x, y])))
            own = {"image_id": "1.tif", "type_id": CELLS[cell.findtext("name", "")]}
            features.append({"properties": {**own, "bounds_imcoords": bounds}})
    folder.mkdir(parents=True)
    tifffile.imwrite(folder / "1.tif", pixels, tile=(256, 256), compression="zlib")
    (folder / "labels.geojson").write_text(json.dumps({"features": features}))
    return corners


def labels_in(geojson: Path) -> COCO:
    labels, boxes = COCO(), []
    for number, feature in enumerate(json.loads(geojson.read_text())["features"], 1):
        left, top, right, bottom = map(int, feature["properties"]["bounds_imcoords"].split(","))
        box = {"bbox": [left, top, right - left, bottom - top], "area": 1, "iscrowd": 0}
        boxes.append(
            {"id": number, "image_id": 1, "category_id": feature["properties"]["type_id"], **box}
        )
    categories = [{"id": number} for number in CELLS.values()]
    labels.dataset = {"images": [{"id": 1}], "annotations": boxes, "categories": categories}
    labels.createIndex()
    return labels


def on_a_large_image(cfg: Path, folder: Path) -> list[bool]:
    data, out = folder / "large", folder / "large-found"
    assemble(folder / "bccd", "train", data / "train")
    corners = assemble(folder / "bccd", "val", data / "val")
    labels = labels_in(data / "val/labels.geojson")
    pieces = [folder / f"bccd/JPEGImages/{name}.jpg" for name in corners]
    run("train", cfg, "--data", data, "--out", folder / "chips", "train.steps=300")
    met = []
    for model in (folder / "chips/model.onnx", folder / "cells/model.onnx"):
        words = ["--out", str(out), *FOR_SCORING, f"detect.class_ids={list(CELLS.values())}"]
        _, mebibytes = output_and_mebibytes(
            ["predict", str(model), str(data / "val/1.tif"), *words]
        )
        tiled = ap50(labels, json.loads((out / "coco.json").read_text()), 100000)
        run("predict", model, *pieces, *words)
        found = json.loads((out / "coco.json").read_text())
        for entry in found:
            entry["bbox"] = np.add(entry["bbox"], [*corners[entry["image_id"]], 0, 0]).tolist()
            entry["image_id"] = 1
        met.append(
            check(f"{model.parent.name}: tiled AP50", tiled, least=ap50(labels, found, 100000) - 2)
        )
        met.append(check("its peak MiB", mebibytes, most=1430))
    return met


def fastestdet_inputs(folder: Path) -> dict[int, Array]:
    def load(file: Path) -> Array:
        image = Image.open(file).convert("RGB").resize((352, 352), Image.Resampling.BILINEAR)
        return np.asarray(image, np.float32).transpose(2, 0, 1)[None, ::-1] / np.float32(255)

    return {int(file.stem): load(file) for file in sorted(folder.iterdir())}


def fastestdet_boxes(output: Array, image: dict[str, Any], ids: list[int]) -> Records:
    rows = torch.from_numpy(output[0]).flatten(1).T
    cells = torch.cartesian_prod(torch.arange(22), torch.arange(22)).flip(1)
    sides = torch.tensor([image["width"], image["height"]] * 2)
    boxes = torch.cat([(cells + rows[:, 1:3].tanh()) / 22, rows[:, 3:5].sigmoid()], 1) * sides
    best, labels = rows[:, 5:].max(1)
    scores = rows[:, 0] ** 0.6 * best**0.4
    kept = batched_nms(box_convert(boxes, "cxcywh", "xyxy"), scores, labels, 0.45)[:100]
    boxes = box_convert(boxes, "cxcywh", "xywh")
    return [
        {
            "image_id": image["id"],
            "category_id": ids[labels[i]],
            "bbox": boxes[i].tolist(),
            "score": scores[i].item(),
        }
        for i in kept
        if scores[i] > 0.001
    ]


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, images: dict[int, Array]) -> None:
        self.feeds = ({"input.1": image} for image in images.values())

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


def on_fastestdet(model: Path, folder: Path) -> list[bool]:
    images = fastestdet_inputs(folder / "coco/images/val2017")
    labels = COCO(folder / "coco/annotations/instances_val2017.json")

    def outputs_of(file: Path) -> Array:
        # Else ONNX Runtime's own files would saturate on a CPU without VNNI.
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(file, options)
        return np.stack([session.run(None, {"input.1": image})[0] for image in images.values()])

    exact = outputs_of(model)

    def figures(file: Path) -> tuple[float, float]:
        outputs = outputs_of(file)
        pairs = zip(outputs, labels.loadImgs(list(images)), strict=True)
        found = [box for pair in pairs for box in fastestdet_boxes(*pair, sorted(labels.cats))]
        noise = np.sum((outputs - exact) ** 2) + 1e-30
        return float(10 * np.log10(np.sum(exact**2) / noise)), ap50(labels, found)

    # Scales for each channel need opset 13.
    onnx.save(onnx.version_converter.convert_version(onnx.load(model), 13), folder / "13.onnx")
    theirs = []
    for method in ("MinMax", "Entropy", "Percentile"):
        for operators in (None, ["Conv"]):
            quantization.quantize_static(
                folder / "13.onnx",
                folder / "theirs.onnx",
                Feeds(fastestdet_inputs(folder / "coco/images/train2017")),
                op_types_to_quantize=operators,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                calibrate_method=quantization.CalibrationMethod[method],
            )
            theirs.append(figures(folder / "theirs.onnx"))
    preparation = ["data.channels=bgr", "data.resize=stretch", "data.mean=0", "data.std=1"]
    run(
        "qat",
        model,
        "--data",
        folder / "coco",
        "--out",
        folder / "fd",
        "task=distill",
        *preparation,
    )
    decibels, accuracy = figures(folder / "fd/model.onnx")
    print(f"ONNX Runtime's files, SQNR and AP50: {np.round(theirs, 2).tolist()}")
    return [
        check("FastestDet, SQNR", decibels, least=max(theirs)[0] + 2),
        check("its AP50", accuracy, least=figures(model)[1] - 1),
    ]


def main() -> int:
    shared = Path(sys.argv[1])
    cfg = shared / "models/darknet/yolo-fastest-1.1.cfg"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for archive in shared.glob("detection/*.tar"):
            with tarfile.open(archive) as opened:
                opened.extractall(folder)
        met = on_coco(cfg, folder) + on_fastestdet(shared / "models/fastestdet.onnx", folder)
        return int(not all(met + on_bccd(cfg, folder) + on_a_large_image(cfg, folder)))


if __name__ == "__main__":
    sys.exit(main())
