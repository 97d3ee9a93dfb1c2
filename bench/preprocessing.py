"""The normalization of real models, with and without labels. The argument is the test data."""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from pycocotools.coco import COCO

from running import PROGRAM

IMAGENET = "rgb, mean [0.485,0.456,0.406], std [0.229,0.224,0.225]"
UNIT = "rgb, mean [0], std [1]"
SIGNED = "rgb, mean [0.5], std [0.5]"
YOLOS = ["yolov5n", "yolov8n", "yolo26n", "yolo11n-seg", "yolov8n-pose"]
# Each model's labelled data, and what its makers feed it.
MODELS = {
    "cifar10/resnet20_cifar10.onnx": ("cifar10", IMAGENET),
    "cifar10/resnet20_cifar10_bn.onnx": ("cifar10", IMAGENET),
    "models/squeezenet_cifar10.onnx": ("cifar10", UNIT),
    "models/mobilenet_v1_0.25_128.onnx": ("imagenet", SIGNED),
    "resnet18.onnx": ("imagenet", IMAGENET),
    "hf:timm/resnet18.a1_in1k": ("imagenet", IMAGENET),
    "models/espcn_x3.onnx": ("pairs", "gray, mean [0], std [1]"),
    "models/selfie_segmentation.onnx": ("people", UNIT),
    "models/fastestdet.onnx": ("coco", "bgr, mean [0], std [1]"),
    "models/ultraface_rfb_320.onnx": ("coco", SIGNED),
    "models/darknet/yolo-fastest-1.1.cfg": ("coco", UNIT),
    **{f"models/yolo/{name}.onnx": ("coco", UNIT) for name in YOLOS},
}


def prepare(shared: Path, folder: Path) -> None:
    for archive in shared.glob("*/*.tar"):
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(network, example, folder / "resnet18.onnx", dynamo=False, opset_version=17)
    for kind in ("lr", "hr"):
        (folder / "pairs" / kind).mkdir(parents=True)
    for file in sorted((folder / "kodak").glob("*.png")):
        sharp = Image.open(file).convert("L").resize((672, 672), Image.Resampling.LANCZOS)
        sharp.save(folder / "pairs/hr" / file.name)
        sharp.reduce(3).save(folder / "pairs/lr" / file.name)


def write_people(coco: Path, folder: Path) -> None:
    """COCO's pictures that show people, with masks of them."""
    labels = COCO(coco / "annotations/instances_train2017.json")
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for image in labels.loadImgs(labels.getImgIds(catIds=[1])):
        people = labels.loadAnns(labels.getAnnIds([image["id"]], catIds=[1]))
        mask = np.max([labels.annToMask(person) for person in people], axis=0)
        file = Path(shutil.copy(coco / "images/train2017" / image["file_name"], folder / "images"))
        Image.fromarray(mask).save(folder / "masks" / f"{file.stem}.png")


def without_labels(data: Path) -> Path:
    """Up to 100 of its pictures, in one folder."""
    flat = data.with_name(data.name + "-unlabelled")
    if not flat.exists():
        flat.mkdir()
        files = sorted(file for file in data.rglob("*") if file.suffix in (".jpg", ".JPEG", ".png"))
        files = [file for file in files if file.parent.name not in ("hr", "masks")]
        for number, file in enumerate(files[:: max(1, len(files) // 100)][:100]):
            shutil.copy(file, flat / f"{number}{file.suffix}")
    return flat


def outcome(model: str, data: Path, right: str) -> tuple[str, bool]:
    """What a run says of its input, and whether that is sound."""
    command = [str(PROGRAM), "calibrate", model, "--data", str(data), "--dry-run"]
    # The choice is made before any work, so the rest is kept short.
    command += ["train.batch=2", "quant.rounding=nearest", "quant.equalize=false"]
    done = subprocess.run([*command, "quant.correct_bias=false"], capture_output=True, text=True)
    if done.returncode == 2 and "data.normalize=" in done.stderr:
        return "asks", True
    chosen = re.search(r"input: \S+ (.*?) \((.*)\);", done.stderr)
    if done.returncode != 0 or not chosen:
        return done.stderr.strip().splitlines()[-1], False
    return (chosen[2], True) if chosen[1] == right else (f"WRONG: {chosen[1]}", False)


def main(shared: Path, folder: Path) -> int:
    prepare(shared, folder)
    write_people(folder / "tiny_coco", folder / "people")
    sound = True
    for name, (data, right) in MODELS.items():
        model = next((str(at / name) for at in (shared, folder) if (at / name).exists()), name)
        results = [
            outcome(model, at, right) for at in (folder / data, without_labels(folder / data))
        ]
        print(f"| {Path(name).name} | {results[0][0]} | {results[1][0]} |", flush=True)
        sound &= all(is_sound for _, is_sound in results)
    return int(not sound)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]).resolve(), Path(scratch)))
