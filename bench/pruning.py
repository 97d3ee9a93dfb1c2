"""Pruning and `compress` on real models: ResNet-20 beside Torch-Pruning, the speed of many pruned
models in ONNX Runtime, and YOLOv8n on BCCD. Finished runs in `--out` are not made again."""

import argparse
import json
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

import modern
import numpy as np
import onnx
from runtimes import cpu_name, milliseconds, session_of

from ours import check
from running import PROGRAM

RESNET = "cifar10/resnet20_cifar10.onnx"
RESNET_WITH_NORMS = "cifar10/resnet20_cifar10_bn.onnx"
LEAST_TOP1 = {0.5: 90.0, 0.7: 91.0}


def run(command: str, model: Path, data: Path, out: Path, *settings: str) -> dict[str, Any]:
    kept = out.with_name(out.name + ".json")
    if not kept.exists():
        began = time.perf_counter()
        words = [PROGRAM, command, model, "--data", data, "--out", out, "--force", *settings]
        subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr)
        minutes = {"minutes": (time.perf_counter() - began) / 60}
        kept.write_text(json.dumps(json.loads((out / "summary.json").read_text()) | minutes))
    summary: dict[str, Any] = json.loads(kept.read_text())
    return summary


def times_of(first: Path, second: Path) -> list[float]:
    port = onnx.load(second).graph.input[0].type.tensor_type.shape
    shape = [side.dim_value or (224 if axis else 1) for axis, side in enumerate(port.dim)]
    image = np.random.default_rng(0).random(shape, np.float32)
    sessions = {"first": session_of(first), "second": session_of(second)}
    return list(milliseconds(sessions, image, 3).values())


def pruned_resnet(shared: Path, out: Path, keep: float) -> dict[str, Any]:
    folder = out / f"resnet20-{keep}"
    return run("prune", shared / RESNET, out / "cifar10", folder, f"prune.keep={keep}")


def accuracy(shared: Path, out: Path) -> list[bool]:
    met = []
    for keep, least in LEAST_TOP1.items():
        own = pruned_resnet(shared, out, keep)
        met.append(check(f"ResNet-20's top-1 at {keep}", own["metrics"]["top1"], least))
        met.append(check("minutes", own["minutes"], most=10))
    return met


def peer(shared: Path, out: Path) -> list[bool]:
    from torch_pruning_peer import pruned_top1

    met = []
    for keep in LEAST_TOP1:
        own = pruned_resnet(shared, out, keep)
        theirs = pruned_top1(shared / RESNET_WITH_NORMS, out / "cifar10", keep, 60 * own["minutes"])
        met.append(check(f"top-1 at {keep}, beside Torch-Pruning", own["metrics"]["top1"], theirs))
    return met


def speed(shared: Path, out: Path) -> list[bool]:
    """Training changes no width, so there is none. Task distill reads no labels or boxes."""
    exported = {name: out / f"{name}.onnx" for name in modern.TIMM if not name.endswith("fixed")}
    for name, file in exported.items():
        if not file.exists():
            modern.export(name, file)
    settings = {Path(file).stem: words.split() for file, words, _ in modern.SMALL.values()}
    met = []
    for model in [*sorted(shared.rglob("*.onnx")), *exported.values()]:
        words = settings.get(model.stem, ["data.normalize=unit"])
        if model in exported.values():
            words = ["data.normalize=imagenet"]
        if "yolo" not in model.stem:
            words = [*words, "task=distill"]
        words += ["prune.keep=0.7", "prune.images=8", "train.steps=0", "eval.images=0"]
        # With a teacher, a model that lacks its recovery is not refused.
        folder = out / f"speed-{model.stem}"
        own = run("prune", model, out / "coco/images", folder, *words, f"train.teacher={model}")
        onnx.checker.check_model(folder / "model.onnx", full_check=True)
        before, after = times_of(model, folder / "model.onnx")
        what = f"{model.stem}, {before:.1f} ms, at {own['macs'] / own['baseline_macs']:.2f}"
        met.append(check(f"{what}: speed-up", before / after, 1.15 if before > 5 else 0))
    return met


def cells(shared: Path, out: Path) -> list[bool]:
    with tarfile.open(shared / "detection/bccd.tar") as archive:
        archive.extractall(out)
    data, model = out / "bccd", out / "cells/model.onnx"
    start = shared / "models/yolo/yolov8n.onnx"
    run("train", start, data, model.parent, "data.size=320", "train.epochs=12")
    run("calibrate", model, data, out / "cells-int8")
    own = run("compress", model, data, out / "cells-compressed")
    plain, small = times_of(out / "cells-int8/model.onnx", out / "cells-compressed/model.onnx")
    return [
        check("YOLOv8n's AP50 on BCCD", own["metrics"]["ap50"], own["baseline"]["ap50"] - 1),
        check("speed-up over plain int8", plain / small, 1.5),
        check("minutes", own["minutes"], most=60),
    ]


def search(shared: Path, out: Path) -> list[bool]:
    own = run("compress", shared / RESNET, out / "cifar10", out / "resnet20-compressed")
    return [
        check("compressed ResNet-20's top-1", own["metrics"]["top1"], own["baseline"]["top1"] - 1),
        check("share of the multiply-adds", own["macs"] / own["baseline_macs"], most=0.7),
    ]


def main() -> int:
    parts = {part.__name__: part for part in (accuracy, peer, speed, cells, search)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder of the data's archives and models")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    modern.extract(options.shared, options.out)
    print(cpu_name())
    met = [one for name in options.parts for one in parts[name](options.shared, options.out)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
