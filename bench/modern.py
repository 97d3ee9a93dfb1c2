"""Today's classifiers and detectors after default quantization: accuracy, size and speed, for us,
for ONNX Runtime's tool at its best, and for NNCF. Files in --out that exist are used again."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tarfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from runtimes import Array, cpu_kinds, cpu_name, import_openvino, milliseconds, session_of

from ours import check
from running import PROGRAM

TIMM = {
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "convnext": "convnext_atto.d2_in1k",
    "deit": "deit_tiny_patch16_224.fb_in1k",
    "deit_fixed": "deit_tiny_patch16_224.fb_in1k",
}
YOLOS = ["yolov5n", "yolov8n", "yolo26n", "yolo11n-seg"]
# Each with its file, its normalization, and the folder that it is calibrated on.
SMALL = {
    "resnet20": ("cifar10/resnet20_cifar10.onnx", "data.normalize=imagenet", "cifar10"),
    "squeezenet": ("models/squeezenet_cifar10.onnx", "data.normalize=unit", "cifar10"),
    "mobilenet_v1": ("models/mobilenet_v1_0.25_128.onnx", "data.normalize=signed", "imagenet"),
    "fastestdet": ("models/fastestdet.onnx", "data.normalize=unit data.channels=bgr", "coco"),
    "ultraface": ("models/ultraface_rfb_320.onnx", "data.normalize=signed", "coco"),
    "selfie": ("models/selfie_segmentation.onnx", "data.normalize=unit", "coco"),
    "espcn": ("models/espcn_x3.onnx", "data.normalize=unit", "coco"),
    "yolov8n-pose": ("models/yolo/yolov8n-pose.onnx", "data.normalize=unit", "coco"),
}
PEER_IMAGES = 300  # NNCF's default


@dataclass
class Subject:
    name: str
    model: Path
    data: Path
    out: Path
    settings: list[str]

    def made(self, kind: str, make: Callable[[Path], object]) -> Path:
        file = self.out / f"{self.name}-{kind}/model.onnx"
        if not file.exists():
            make(file)
        return file

    def ours(self, command: str = "calibrate", target: str = "onnxruntime") -> Path:
        words = [PROGRAM, command, self.model, "--data", self.data, *self.settings, "--force"]
        words += ["eval.images=0", f"quant.target={target}", "--out"]
        return self.made(
            f"{command}-{target}",
            lambda file: subprocess.run([*map(str, words), file.parent], check=True),
        )


class Reader(quantization.CalibrationDataReader):
    def __init__(self, name: str, images: list[Array]) -> None:
        self.left = ({name: image} for image in images)

    def get_next(self) -> dict[str, Array] | None:
        return next(self.left, None)


def decoding_of(model: onnx.ModelProto) -> list[str]:
    """The names of the nodes from which no Conv with a bias follows."""
    feeding: set[str] = set()
    names = []
    for node in reversed(model.graph.node):
        if (node.op_type == "Conv" and len(node.input) > 2) or feeding & set(node.output):
            feeding |= set(node.input)
        elif node.op_type != "Constant":
            names.append(node.name)
    return names


def peer_files(subject: Subject, load: Callable[[], list[Array]], cpu: str) -> dict[str, Path]:
    model = onnx.load(subject.model)
    name = model.graph.input[0].name
    left_float = decoding_of(model) if subject.name in YOLOS else []

    def by_onnxruntime(file: Path, reduce_range: bool) -> None:
        file.parent.mkdir(exist_ok=True)
        quantization.quant_pre_process(subject.model, file, skip_symbolic_shape=True)
        quantization.quantize_static(
            file,
            file,
            Reader(name, load()),
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=left_float,
        )

    def by_nncf(file: Path) -> None:
        os.environ["NNCF_CI"] = "1"  # so it sends no telemetry
        import_openvino()
        import nncf

        images = [{name: image} for image in load()]
        options: dict[str, Any] = {"preset": nncf.QuantizationPreset.MIXED}
        if subject.name.startswith("deit"):
            options = {"model_type": nncf.ModelType.TRANSFORMER}
        if left_float:
            options["ignored_scope"] = nncf.IgnoredScope(names=left_float, validate=False)
        file.parent.mkdir(exist_ok=True)
        onnx.save(
            nncf.quantize(model, nncf.Dataset(images), subset_size=len(images), **options), file
        )

    reduced = cpu == "AVX2"
    return {
        "tool": subject.made(f"tool-{cpu}", lambda file: by_onnxruntime(file, reduced)),
        "nncf": subject.made("nncf", by_nncf),
    }


def speedups(files: dict[str, Path], runtime: str, cpu: str) -> dict[str, float]:
    """Over the first file, in a process that sees that kind of CPU."""
    words = [sys.executable, __file__, "--time", runtime, *map(str, files.values())]
    times = json.loads(subprocess.check_output(words, env=cpu_kinds()[cpu]))
    return {name: round(times[0] / time, 2) for name, time in zip(files, times, strict=True)}


def time_files(runtime: str, files: list[str]) -> None:
    axes = onnx.load(files[0]).graph.input[0].type.tensor_type.shape.dim
    image = np.random.default_rng(0).random([axis.dim_value or 1 for axis in axes], np.float32)
    sessions = {str(i): session_of(Path(file), runtime) for i, file in enumerate(files)}
    print(json.dumps(list(milliseconds(sessions, image, 2).values())))


def check_speed_and_size(subject: Subject, load: Callable[[], list[Array]]) -> list[bool]:
    size = subject.ours().stat().st_size / subject.model.stat().st_size
    met = [check(f"{subject.name}'s share of the bytes", size, most=0.4)]
    for cpu in cpu_kinds():
        peers = peer_files(subject, load, cpu)
        own = {"float": subject.model, "ours": subject.ours(), "tool": peers["tool"]}
        in_ort = speedups(own, "onnxruntime", cpu)
        own = {
            "float": subject.model,
            "ours": subject.ours(target="openvino"),
            "nncf": peers["nncf"],
        }
        in_openvino = speedups(own, "openvino", cpu)
        print(f"{subject.name} with {cpu}: ONNX Runtime {in_ort}, OpenVINO {in_openvino}")
        is_light = subject.name in ("mobilenetv3", "efficientnet", "convnext")
        least = {"VNNI": 1.2, "AVX2": 1}[cpu] if is_light else 1.3
        met += [
            check("speed-up", in_ort["ours"], least),
            check("speed over the tool's", in_ort["ours"] / in_ort["tool"], 0.9),
            check("speed over NNCF's", in_openvino["ours"] / in_openvino["nncf"], 0.9),
        ]
    return met


def export(name: str, file: Path) -> None:
    import timm
    import torch

    model = timm.create_model(TIMM[name], pretrained=True).eval()
    free = {} if name.endswith("fixed") else {"x": {0: "N"}}
    options = {"dynamo": False, "opset_version": 17, "input_names": ["x"], "dynamic_axes": free}
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), file, **options)


def crops(files: list[Path]) -> list[Array]:
    from PIL import Image
    from torchvision import transforms

    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    fit = transforms.Compose(
        [*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    )
    return [fit(Image.open(file).convert("RGB")).numpy()[None] for file in files]


def classifier(name: str, out: Path) -> list[bool]:
    data = out / "imagenet"
    subject = Subject(name, out / f"{name}.onnx", data, out, ["data.normalize=imagenet"])
    if not subject.model.exists():
        export(name, subject.model)

    def load() -> list[Array]:
        return crops(sorted(data.glob("train/*/*"))[:PEER_IMAGES])

    scored = sorted(data.glob("val/*/*"))
    classes = (data / "classes.txt").read_text().split()
    images, labels = crops(scored), [classes.index(file.parent.name) for file in scored]
    files = {"float": subject.model, "ours": subject.ours()}
    files |= peer_files(subject, load, next(iter(cpu_kinds())))
    chosen, agreement, change = {}, {}, {}
    for kind, file in files.items():
        session = session_of(file, "openvino" if kind == "nncf" else "onnxruntime", 0)
        chosen[kind] = np.array([session(image)[0].argmax() for image in images])
        gains = 100.0 * (chosen[kind] == labels) - 100.0 * (chosen["float"] == labels)
        agreement[kind], change[kind] = 100 * np.mean(chosen[kind] == chosen["float"]), gains.mean()
        print(
            f"{name}, {kind}: top-1 {100 * np.mean(chosen[kind] == labels):.1f} "
            f"({change[kind]:+.1f} ± {gains.std() / np.sqrt(len(gains)):.1f}), "
            f"agreement {agreement[kind]:.1f}"
        )
    return [
        check("points lost", max(0, -change["ours"]), most=1),
        check("agreement", agreement["ours"], max(95, agreement["tool"], agreement["nncf"])),
        *check_speed_and_size(subject, load),
    ]


def detector(name: str, shared: Path, out: Path, trains: bool) -> list[bool]:
    from coco_boxes import Scoring, jackknife_error, letterboxed

    data = out / "coco/images/train2017"
    subject = Subject(name, shared / f"models/yolo/{name}.onnx", data, out, ["data.normalize=unit"])

    def load() -> list[Array]:
        return [letterboxed(file)[0] for file in sorted(data.iterdir())]

    tiny = out / "tiny_coco"
    scoring = Scoring([(out / "coco", "val2017"), (tiny, "train2017"), (tiny, "val2017")])
    files = {"ours": subject.ours()} | ({"qat": subject.ours("qat")} if trains else {})
    files |= peer_files(subject, load, next(iter(cpu_kinds())))
    exact = scoring.precisions(session_of(subject.model, threads=0))
    print(f"{name}, float: AP {exact[0]:.2f} on {len(scoring.files)} images")
    met = []
    # OpenVINO 2026.5 finds no boxes with NNCF's files, which are right in ONNX Runtime.
    for kind, file in (files | {"for openvino": subject.ours(target="openvino")}).items():
        runtime = "openvino" if kind == "for openvino" else "onnxruntime"
        changes = scoring.precisions(session_of(file, runtime, 0)) - exact
        print(f"{name}, {kind}: {changes[0]:+.2f} ± {jackknife_error(changes):.2f}")
        if most := {"ours": 1, "for openvino": 1, "qat": 0.5}.get(kind):
            met.append(check("points lost", max(0, -changes[0]), most=most))
    return met + check_speed_and_size(subject, load)


def small_model(name: str, shared: Path, out: Path) -> list[bool]:
    file, settings, folder = SMALL[name]
    data = out / ("coco/images" if folder == "coco" else folder)
    subject = Subject(name, shared / file, data, out, settings.split())
    words = [PROGRAM, "verify", subject.ours().parent, "--json", "eval.images=100"]
    verified = json.loads(subprocess.check_output(list(map(str, words)), stderr=subprocess.DEVNULL))
    met = [check(f"{name}'s SQNR", verified["metrics"]["sqnr"], 15)]
    for cpu in cpu_kinds():
        gains = speedups({"float": subject.model, "ours": subject.ours()}, "onnxruntime", cpu)
        met.append(check(f"speed-up with {cpu}", gains["ours"], 0.97))
    return met


def extract(shared: Path, out: Path) -> None:
    if not (out / "coco").exists():
        for pattern in ("imagenet/*.tar", "cifar10/*.tar", "detection/*coco.tar"):
            for archive in shared.glob(pattern):
                with tarfile.open(archive) as opened:
                    opened.extractall(out)


def main() -> int:
    if sys.argv[1:2] == ["--time"]:
        time_files(sys.argv[2], sys.argv[3:])
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder of the data's archives and models")
    parser.add_argument("models", nargs="*", default=[*TIMM, *YOLOS, *SMALL])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--qat", action="store_true", help="also train the detectors")
    options = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    extract(options.shared, options.out)
    print(cpu_name())
    met = []
    for name in options.models:
        if name in TIMM:
            met += classifier(name, options.out)
        elif name in YOLOS:
            met += detector(name, options.shared, options.out, options.qat)
        else:
            met += small_model(name, options.shared, options.out)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
