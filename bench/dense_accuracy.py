"""Dense models on real images: CamVid for TIDL, ESPCN on Kodak, and timm's ResNet-18.

Its argument is the folder of test data that docs/development.md describes.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnxruntime
import timm
import torch
import yaml
from PIL import Image

from ours import check, output_and_mebibytes

Array = npt.NDArray[np.float32]
RECIPE = Path(__file__).resolve().parent.parent / "recipes/camvid.yaml"
WEIGHTS = "timm/resnet18.a1_in1k"
CLASSES = 11


def run(*words: object) -> str:
    return output_and_mebibytes([str(word) for word in words])[0]


def normalized(files: list[Path]) -> Array:
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files]) / 255
    values = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2), np.float32)


def outputs_of(model: Path, images: Array) -> Array:
    session = onnxruntime.InferenceSession(model)
    return np.concatenate([session.run(None, {"input": image[None]})[0] for image in images])


def miou_in_onnxruntime(model: Path, data: Path) -> float:
    found = outputs_of(model, normalized(sorted(data.glob("val/*")))).argmax(1)
    masks = np.stack(
        [np.asarray(Image.open(file), int) for file in sorted(data.glob("valannot/*"))]
    )
    pairs = (CLASSES * masks + found)[masks < CLASSES]
    confusion = np.bincount(pairs, minlength=CLASSES**2).reshape(CLASSES, CLASSES)
    hits = confusion.diagonal()
    return float(100 * np.mean(hits / (confusion.sum(0) + confusion.sum(1) - hits)))


def on_camvid(folder: Path) -> list[bool]:
    data, out = folder / "camvid", folder / "seed0"
    run("run", RECIPE, "--data", data, "--out", out)
    trained = json.loads((out / "summary.json").read_text())["stages"][0]
    minutes = trained["steps"] * 8 / trained["images_per_second"] / 60
    exact = trained["metrics"]["miou"]
    met = [check("CamVid, mIoU", exact, least=50), check("its minutes", minutes, most=20)]

    recipe = yaml.safe_load(RECIPE.read_text())
    recipe |= {
        "inputs": {"model": str(out / "stages/1-train.onnx")},
        "stages": recipe["stages"][1:3],
    }
    (folder / "quantize.yaml").write_text(yaml.safe_dump(recipe))
    scores = []
    for seed in range(3):
        out = folder / f"seed{seed}"
        if seed > 0:
            run("run", folder / "quantize.yaml", "--data", data, "--out", out, f"seed={seed}")
        stages = json.loads((out / "summary.json").read_text())["stages"]
        by_name = {stage["stage"]: stage["metrics"]["miou"] for stage in stages}
        scores.append([by_name["calibrate"], by_name["qat"]])
        theirs = miou_in_onnxruntime(out / "model.onnx", data)
        print(f"seed {seed}: {np.round(scores[-1], 2).tolist()}; {theirs:.2f} in ONNX Runtime")
        met.append(check("its distance from ours", abs(theirs - by_name["qat"]), most=0.1))
    calibrated, rounded = np.mean(scores, 0)
    met.append(check("calibrated for tidl", calibrated, least=exact - 1.5))
    return [*met, check("after qat", rounded, least=exact - 0.5)]


def on_kodak(model: Path, folder: Path) -> list[bool]:
    """The middle 510 pixels, shrunk by 3. It calibrates on other photographs, without targets."""
    sharp = []
    for file in sorted(folder.glob("kodak/*.png")):
        luma = Image.open(file).convert("YCbCr").getchannel(0)
        left, top = (luma.width - 510) // 2, (luma.height - 510) // 2
        sharp.append(luma.crop((left, top, left + 510, top + 510)))
    small = np.stack(
        [np.asarray(image.resize((170, 170), Image.Resampling.BICUBIC)) for image in sharp]
    )
    inputs = np.pad(small, ((0, 0), (0, 54), (0, 54)), "edge")[:, None] / np.float32(255)

    def psnr(file: Path) -> float:
        errors = outputs_of(file, inputs)[:, 0, :510, :510].clip(0, 1) - np.array(sharp) / 255
        return float(np.mean(-10 * np.log10(np.mean(errors**2, (1, 2)))))

    words = ["data.mean=0", "data.std=1", "eval.images=4"]
    run("calibrate", model, "--data", folder / "coco/images", "--out", folder / "espcn", *words)
    return [check("ESPCN in int8, dB", psnr(folder / "espcn/model.onnx"), least=psnr(model) - 0.15)]


def on_timm(folder: Path) -> list[bool]:
    images = normalized(sorted(folder.glob("camvid/val/*"))[::10])
    np.save(folder / "images.npy", images)
    run("predict", f"hf:{WEIGHTS}", folder / "images.npy", "--out", folder / "timm")
    with torch.no_grad():
        theirs = timm.create_model(f"hf_hub:{WEIGHTS}", pretrained=True).eval()(
            torch.from_numpy(images)
        )
    distance = np.abs(np.load(folder / "timm/logits.npy") - theirs.numpy()).max()
    return [check("logits' distance from timm's, in millionths", 1e6 * distance, most=100)]


def main() -> int:
    shared = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for archive in ("segmentation/camvid", "kodak/kodak", "detection/coco"):
            with tarfile.open(shared / f"{archive}.tar") as opened:
                opened.extractall(folder)
        met = on_timm(folder) + on_kodak(shared / "models/espcn_x3.onnx", folder)
        return int(not all(met + on_camvid(folder)))


if __name__ == "__main__":
    sys.exit(main())
