"""Codebooks on real models: ResNet-20's accuracy, the ResNets' sizes, and each improvement.

Its argument is the folder of test data that docs/development.md describes.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import onnxruntime
import torch
from PIL import Image
from torchvision import transforms

from ours import check, measure

RESNET18, RESNET50 = "hf:timm/resnet18.a1_in1k", "hf:timm/resnet50.a1_in1k"
LENGTHS = ("train.steps=0", "train.epochs=3")
# Each row adds its setting to those above it.
IMPROVEMENTS = {
    "plain k-means": "codebook.clustering=plain",
    "annealed": "codebook.clustering=annealed",
    "permuted": "codebook.permute=true",
    "error of the output": "codebook.error=output",
    "fresh statistics": "codebook.refresh=true",
}


def run(model: object, data: Path, *settings: str) -> tuple[Path, dict[str, float]]:
    out = data.parent / "run"
    words = ["codebook", str(model), "--data", str(data), "--out", str(out), "--force", *settings]
    words.append("data.normalize=imagenet")
    seconds = measure(words).seconds
    return out / "model.onnx", json.loads((out / "summary.json").read_text()) | {"seconds": seconds}


def top1_in_onnxruntime(model: Path, data: Path) -> float:
    classes, files = (data / "classes.txt").read_text().split(), sorted(data.glob("val/*/*"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    port = session.get_inputs()[0]
    fit = [transforms.Resize(256), transforms.CenterCrop(224)] if port.shape[2] == 224 else []
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    prepare = transforms.Compose([*fit, transforms.ToTensor(), normalize])

    def is_right(file: Path) -> bool:
        scores = session.run(
            None, {port.name: prepare(Image.open(file).convert("RGB")).numpy()[None]}
        )
        return bool(scores[0].argmax() == classes.index(file.parent.name))

    return 100 * sum(map(is_right, files)) / len(files)


def on_cifar(models: Path, data: Path) -> list[bool]:
    model, figures = run(models / "resnet20_cifar10_bn.onnx", data)
    top1 = top1_in_onnxruntime(model, data)
    met = [
        check("ResNet-20, top-1", top1, least=89.7),
        check("its bytes", figures["size_bytes"], most=110_000),
        check("its seconds", figures["seconds"], most=300),
    ]
    model, _ = run(models / "resnet20_cifar10.onnx", data)
    return [*met, check("folded", top1_in_onnxruntime(model, data), least=top1 - 1)]


def sizes(data: Path) -> list[bool]:
    met = []
    quick = ["train.steps=0", "eval.images=0", "codebook.iterations=1", "codebook.images=8"]
    for model, blocks, published in (
        (RESNET18, "small", 1.54),
        (RESNET18, "large", 1.03),
        (RESNET50, "small", 5.09),
    ):
        _, figures = run(model, data, f"codebook.blocks={blocks}", *quick)
        counted = round(figures["counted_bytes"] / 2**20, 2)
        what = f"{model}, {blocks} blocks, a file of {figures['size_bytes']} bytes, counts MB"
        met.append(check(what, counted, published, published))
    return met


def improvements(data: Path) -> list[bool]:
    settings = ["codebook.permute=false", "codebook.error=weights", "codebook.refresh=false"]
    rows = []
    for name, setting in IMPROVEMENTS.items():
        settings.append(setting)
        models = (run(RESNET18, data, *settings, "eval.images=0", length)[0] for length in LENGTHS)
        rows.append([top1_in_onnxruntime(model, data) for model in models])
        print(f"{name}: {rows[-1][0]:.1f} before fine-tuning, {rows[-1][1]:.1f} after", flush=True)
    return [
        check("the default's top-1", ours, plain + 0.1)
        for plain, ours in zip(rows[0], rows[-1], strict=True)
    ]


def main() -> int:
    torch.set_num_threads(1)
    shared = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for archive in [*shared.glob("cifar10/*.tar"), shared / "imagenet/imagenet.tar"]:
            with tarfile.open(archive) as opened:
                opened.extractall(folder)
        met = on_cifar(shared / "cifar10", folder / "cifar10") + sizes(folder / "imagenet")
        return int(not all(met + improvements(folder / "imagenet")))


if __name__ == "__main__":
    sys.exit(main())
