"""Pretrained ImageNet models in int8: ours against the files of ONNX Runtime's own tool."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from numpy.typing import NDArray
from onnxruntime import quantization
from PIL import Image
from runtimes import compile_in_openvino
from torchvision import transforms

from ours import check
from running import PROGRAM

Array = NDArray[Any]
BATCH = 10


@dataclass(frozen=True)
class Pretrained:
    load: Callable[[], torch.nn.Module]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def export(self, path: Path) -> None:
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}}
        example = (torch.zeros(1, 3, 224, 224),)
        torch.onnx.export(
            self.load().eval(), example, path, dynamo=False, opset_version=17, **names
        )

    def pixels(self, files: list[Path]) -> Array:
        steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
        fit = transforms.Compose([*steps, transforms.Normalize(self.mean, self.std)])
        return np.stack([fit(Image.open(file).convert("RGB")).numpy() for file in files])


MODELS = {
    "resnet18": Pretrained(lambda: timm.create_model("resnet18.a1_in1k", pretrained=True)),
    "resnet50": Pretrained(lambda: timm.create_model("resnet50.a1_in1k", pretrained=True)),
    "vit": Pretrained(
        lambda: transformers.ViTForImageClassification.from_pretrained(
            "google/vit-base-patch16-224"
        ),
        (0.5,) * 3,
        (0.5,) * 3,
    ),
}


class Batches(quantization.CalibrationDataReader):
    def __init__(self, images: Array) -> None:
        self.left = ({"x": images[i : i + BATCH]} for i in range(0, len(images), BATCH))

    def get_next(self) -> dict[str, Array] | None:
        return next(self.left, None)


def session_of(model: Path, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def choices(model: Path, images: Array) -> Array:
    session = session_of(model)
    scores = [session.run(None, feeds)[0] for feeds in Batches(images).left]
    return np.asarray(np.concatenate(scores).argmax(1))


def milliseconds(models: dict[str, Path], image: Array) -> dict[str, float]:
    """Of one image on one thread, as the median of interleaved runs."""
    sessions = {name: session_of(model, 1) for name, model in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    for order in [*itertools.permutations(sessions.items())] * 50:  # each leaves the caches colder
        for name, session in order:
            began = time.perf_counter()
            session.run(None, {"x": image})
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(runs) for name, runs in times.items()}


def integer_share_in_openvino(model: Path) -> float:
    compiled = compile_in_openvino(model)
    steps = [step.get_rt_info() for step in compiled.get_runtime_model().get_ordered_ops()]
    kinds = [s["runtimePrecision"].astype(str) for s in steps if s["layerType"] == "Convolution"]
    return sum(kind in ("u8", "i8") for kind in kinds) / len(kinds)


def compare(name: str, data: Path, folder: Path) -> bool:
    model = MODELS[name]
    files = {"float": folder / "float.onnx", "ours": folder / "run/model.onnx"}
    files["theirs"] = folder / "theirs.onnx"
    model.export(files["float"])
    words = [str(PROGRAM), "calibrate", str(files["float"]), "--data", str(data), "--force"]
    words += [f"data.mean={model.mean}", f"data.std={model.std}", "eval.images=0"]
    subprocess.run([*words, "--out", str(folder / "run")], check=True)
    quantization.quantize_static(
        files["float"],
        files["theirs"],
        Batches(model.pixels(sorted(data.glob("train/*/*")))),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )

    scored = sorted(data.glob("val/*/*"))
    classes = (data / "classes.txt").read_text().split()
    images, labels = model.pixels(scored), [classes.index(file.parent.name) for file in scored]
    chosen = {kind: choices(file, images) for kind, file in files.items()}
    top1 = {kind: 100 * float(np.mean(own == labels)) for kind, own in chosen.items()}
    agreement = {kind: 100 * float(np.mean(own == chosen["float"])) for kind, own in chosen.items()}
    print(name, json.dumps({"top1": top1, "agreement": agreement}), flush=True)
    met = [
        check(f"{name}'s drop", max(0, top1["float"] - top1["ours"]), most=1),
        check(f"{name}'s agreement over theirs", agreement["ours"] / agreement["theirs"], 1),
    ]
    if name == "resnet50":
        times = milliseconds(files, images[:1])
        print(name, json.dumps({"milliseconds": times}))
        met.append(check("speed over theirs", times["theirs"] / times["ours"], 1))
        met.append(check("integer share in OpenVINO", integer_share_in_openvino(files["ours"]), 1))
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument(
        "--data", type=Path, required=True, help="ImageNet's train/, val/ and classes.txt"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(name, options.data, Path(folder)) for name in options.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
