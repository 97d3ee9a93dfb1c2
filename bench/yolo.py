"""YOLOs beside Ultralytics: fine-tuning on BCCD and on generated shapes, and the real models'
scores in float and in int8. Results in --out that exist are used again."""

import argparse
import ctypes
import json
import statistics
import subprocess
import sys
import tarfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import ultralytics_peer as peer
import yolo_data
from PIL import Image
from runtimes import cpu_name

from ours import check
from running import PROGRAM

Figures = dict[str, float]
METRIC = {"detect": "ap", "segment": "mask_ap", "pose": "keypoint_ap", "obb": "ap"}
# For each task: the network, and the file that its weights come from.
STARTS = {
    "detect": ("yolov8n", "yolov8n"),
    "segment": ("yolo11n-seg", "yolo11n-seg"),
    "pose": ("yolov8n-pose", "yolov8n-pose"),
    "obb": ("yolov8n-obb", "yolov8n"),
}
REAL = {"yolov5n": "detect", "yolov8n": "detect", "yolo26n": "detect"}
REAL |= {"yolo11n-seg": "segment", "yolov8n-pose": "pose"}


def kept(out: Path, work: Callable[[], Figures]) -> Figures:
    file = out.with_suffix(".json")
    if not file.exists():
        file.write_text(json.dumps(work()))
    figures: Figures = json.loads(file.read_text())
    print(f"{out.name}:", ", ".join(f"{key} {value:.2f}" for key, value in figures.items()))
    return figures


def ours(command: str, model: Path, data: Path, out: Path, *settings: str) -> Figures:
    def work() -> Figures:
        began = time.perf_counter()
        words = [PROGRAM, command, model, "--data", data, "--out", out, "--force", *settings]
        subprocess.run(list(map(str, words)), check=True, capture_output=True)
        seconds = time.perf_counter() - began
        summary = json.loads((out / "summary.json").read_text())
        baseline = {f"float_{key}": value for key, value in summary.get("baseline", {}).items()}
        figures = summary["metrics"] | baseline
        return {key: figures[key] for key in figures if "ap" in key} | {"seconds": seconds}

    return kept(out, work)


def start_for(layout: str, source: Path, data: Path, size: int) -> Path:
    files = sorted(data.parent.glob("images/train/*"))[:64]
    pixels = np.stack([np.asarray(Image.open(file).resize((size, size))) for file in files])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    return peer.checkpoint(layout, source, images, data.parent / f"{layout}.pt")


def fine_tuning(name: str, models: Path, out: Path) -> list[bool]:
    data, model = yolo_data.bccd(out / "bccd", out / "cells"), models / f"{name}.onnx"
    start = start_for(name, model, data, 320)
    options = {"epochs": 12, "imgsz": 320} | ({"nms": False} if name == "yolo26n" else {})

    def one(seed: int) -> list[Figures]:
        theirs, run, int8 = (out / f"{name}-{seed}-{kind}" for kind in ("theirs", "ours", "qat"))
        return [
            kept(theirs, lambda: peer.train(start, data, theirs, seed=seed, **options)),
            ours("train", model, data, run, "data.size=320", "train.epochs=12", f"seed={seed}"),
            ours("qat", run / "model.onnx", data, int8, f"seed={seed}"),
        ]

    theirs, own, int8 = (
        {key: statistics.mean(run[key] for run in runs) for key in runs[0]}
        for runs in zip(one(0), one(1), strict=True)
    )
    met = [check("share of its time", own["seconds"] / theirs["seconds"], most=0.5)]
    for key in ("ap", "ap50"):
        met.append(check(f"{name}'s {key}", own[key], theirs[key] - 1))
        met.append(check("after qat", int8[key], own[key] - 0.5))
    return met


def shapes(task: str, models: Path, out: Path) -> list[bool]:
    layout, source = STARTS[task]
    data, key = yolo_data.generated(task, out / f"{task}-shapes"), METRIC[task]
    start = start_for(layout, models / f"{source}.onnx", data, yolo_data.SIDE)
    size = {"imgsz": yolo_data.SIDE}
    other, run, int8 = (out / f"{task}-{kind}" for kind in ("theirs", "ours", "int8"))
    theirs = kept(other, lambda: peer.train(start, data, other, epochs=16, **size))
    own = ours("train", peer.export(start, yolo_data.SIDE), data, run, "train.epochs=16")
    judged = kept(
        out / f"{task}-judged", lambda: peer.validate(run / "model.onnx", data, task, **size)
    )
    met = []
    if task == "segment":
        # Its masks of the labels are an eighth too large here, and its models learn that.
        words = [PROGRAM, "eval", peer.export(other / "weights/best.pt", yolo_data.SIDE), "--json"]
        exact = json.loads(subprocess.check_output([*map(str, words), "--data", data]))
        met.append(check("mask_ap, by COCO's rules", own[key], exact[key] - 2))
    return [
        *met,
        check(f"{task}'s {key}, by their scoring", judged[key], theirs[key] - 2),
        check("in int8", ours("qat", run / "model.onnx", data, int8)[key], own[key] - 1),
    ]


def real(name: str, models: Path, out: Path) -> list[bool]:
    task, model, run = REAL[name], models / f"{name}.onnx", out / f"{name}-int8"
    data, key = out / "coco/data.yaml", METRIC[task]
    if task != "detect":
        others = out / "coco/images/train2017"
        data = yolo_data.tiny_coco(out / "tiny_coco", task, out / f"{task}-coco", others)
    own = ours("calibrate", model, data, run)
    met = [check(f"{name}'s {key} in int8", own[key], own[f"float_{key}"] - 1)]
    if name == "yolov5n":  # Ultralytics no longer reads heads with anchors
        return met
    exact = kept(out / f"{name}-judged", lambda: peer.validate(model, data, task))
    int8 = kept(out / f"{name}-int8-judged", lambda: peer.validate(run / "model.onnx", data, task))
    for one in sorted({"ap", key}):
        met.append(check(f"float {one} apart", abs(exact[one] - own[f"float_{one}"]), most=0.3))
        met.append(check(f"int8 {one} apart", abs(int8[one] - own[one]), most=0.3))
    return met


def main() -> int:
    parts = {f"bccd:{name}": fine_tuning for name in ("yolov8n", "yolo26n")}
    parts |= {f"shapes:{task}": shapes for task in STARTS} | {f"real:{name}": real for name in REAL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder of the data's archives and models")
    parser.add_argument("parts", nargs="*", default=[*parts], help=f"of {', '.join(parts)}")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # The peer keeps what it frees, as we do: glibc's M_MMAP_MAX and M_TRIM_THRESHOLD.
    for option, value in ((-4, 0), (-1, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)
    out = options.out.resolve()
    if not (out / "coco").exists():
        for archive in options.shared.glob("detection/*.tar"):
            with tarfile.open(archive) as opened:
                opened.extractall(out)
        listed = out / "coco/data.yaml"  # Ultralytics would take its path from the working folder
        listed.write_text(listed.read_text().replace("path: .\n", ""))
    print(cpu_name())
    met = []
    for part in options.parts:
        met += parts[part](part.split(":")[1], options.shared / "models/yolo", out)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
