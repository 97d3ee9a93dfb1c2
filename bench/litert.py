"""Files for LiteRT after default quantization: their scores and speed there, beside the int8 files
of onnx2tf, and on microcontrollers. Files in --out that exist are used again."""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from coco_boxes import Scoring, jackknife_error, letterboxed
from modern import TIMM, export, extract
from PIL import Image
from runtimes import Array, Session, cpu_name, milliseconds, session_of
from torchvision import transforms

from litert_files import Tflite, in_tflite_micro, off_the_npu
from ours import check
from running import PROGRAM

NORMALIZATIONS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "signed": (0.5, 0.5),
    "unit": (0, 1),
}
PEER_IMAGES = 200
CHIPS = ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"]


@dataclass
class Subject:
    file: str
    data: str
    normalize: str
    side: int = 224
    resized: int = 256

    def images(self, files: list[Path]) -> list[Array]:
        if "yolo" in self.file:
            return [letterboxed(file)[0] for file in files]
        crop = [transforms.Resize(self.resized), transforms.CenterCrop(self.side)]
        fit = transforms.Compose(
            [
                *(crop if self.resized else [transforms.Resize((self.side, self.side))]),
                transforms.ToTensor(),
                transforms.Normalize(*NORMALIZATIONS[self.normalize]),
            ]
        )
        return [fit(Image.open(file).convert("RGB")).numpy()[None] for file in files]


SUBJECTS = {
    "resnet20": Subject("cifar10/resnet20_cifar10.onnx", "cifar10", "imagenet", 32, 32),
    "mobilenet_v1": Subject("models/mobilenet_v1_0.25_128.onnx", "imagenet", "signed", 128, 146),
    **{
        name: Subject("", "imagenet", "imagenet")
        for name in ("mobilenetv3", "efficientnet", "deit")
    },
    "yolov8n": Subject("models/yolo/yolov8n.onnx", "coco", "unit"),
    "selfie": Subject("models/selfie_segmentation.onnx", "coco/images", "unit", 256, 0),
}


def by_onnx2tf(program: Path, model: Path, images: list[Array], out: Path) -> Path | None:
    """Its fully integer file, with float input and output. None if it fails."""
    if not out.exists():
        out.mkdir()
        np.save(out / "images.npy", np.concatenate(images).transpose(0, 2, 3, 1))
        # It would download this for a self-test.
        np.save(
            out / "calibration_image_sample_data_20x128x128x3_float32.npy",
            np.ones((20, 128, 128, 3), np.float32),
        )
        own = onnx.load(model)
        port = own.graph.input[0]
        port.type.tensor_type.shape.dim[0].dim_value = 1  # else it loses track of the layouts
        for node in own.graph.node:  # it also stumbles over a colon in the input's name
            node.input[:] = ["x" if name == port.name else name for name in node.input]
        port.name = "x"
        onnx.save(own, out / "model.onnx")
        words = [str(program), "-i", "model.onnx", "-o", ".", "-oiqt", "-qt", "per-channel"]
        words += ["-cind", port.name, "images.npy", "[[[[0]]]]", "[[[[1]]]]"]
        if port.type.tensor_type.shape.dim[3].dim_value == 3:
            words += ["-kat", port.name]
        wanted = out / "model_integer_quant.tflite"
        with (out / "log").open("w") as log:
            run = subprocess.Popen(
                words, cwd=out, stdout=log, stderr=log, env={"PATH": f"{program.parent}:/usr/bin"}
            )
        while not wanted.exists() and run.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(1)
        time.sleep(1)
        run.kill()  # the files with 16 bits that follow take far longer
    return next(out.glob("model_integer_quant.tflite"), None)


def top1(session: Session, images: list[Array], labels: list[int]) -> float:
    """A background class in front is left out."""
    chosen = [session(image)[0].ravel()[-1000:].argmax() for image in images]
    return float(100 * np.mean(np.equal(chosen, labels)))


def scores(name: str, sessions: dict[str, Session], out: Path) -> dict[str, float]:
    subject = SUBJECTS[name]
    if name == "yolov8n":
        tiny, own = out / "tiny_coco", sessions["ours"]
        scoring = Scoring([(out / "coco", "val2017"), (tiny, "train2017"), (tiny, "val2017")])
        in_pixels = np.array([640] * 4 + [1] * 80, np.float32)[:, None]
        sessions = sessions | {"ours": lambda image: [own(image)[0] * in_pixels]}
        all_groups = {
            kind: scoring.precisions_of(found)
            if (found := scoring.found_by(session))
            else np.zeros(1)
            for kind, session in sessions.items()
        }
        print(f"± {jackknife_error(all_groups['ours'] - all_groups['float']):.2f} for our change")
        return {kind: figures[0] for kind, figures in all_groups.items()}
    if name == "selfie":  # the overlap with the float model's people
        images = subject.images(sorted(out.glob("coco/images/val2017/*")))
        masks = {
            kind: np.array(
                [session(image.transpose(0, 2, 3, 1).copy())[0] > 0.5 for image in images]
            )
            for kind, session in sessions.items()
        }
        exact = masks["float"]
        return {
            kind: 100 * (own & exact).sum() / (own | exact).sum() for kind, own in masks.items()
        }
    images, labels = labelled(subject, out)
    return {kind: top1(session, images, labels) for kind, session in sessions.items()}


def labelled(subject: Subject, out: Path, every: int = 1) -> tuple[list[Array], list[int]]:
    files = sorted(out.glob(f"{subject.data}/val/*/*"))[::every]
    listed = out / subject.data / "classes.txt"
    classes = (
        listed.read_text().split() if listed.exists() else sorted({f.parent.name for f in files})
    )
    return subject.images(files), [classes.index(file.parent.name) for file in files]


def on_microcontrollers(file: Path, images: list[Array], labels: list[int]) -> list[bool]:
    results = iter(in_tflite_micro(file, images))
    micro = top1(lambda _: [next(results)], images, labels)
    return [
        check("top-1 in tflite-micro", micro, top1(Tflite(file), images, labels) - 1),
        *(check(f"operators off the {chip}", off_the_npu(file, chip), most=0) for chip in CHIPS),
    ]


def measure(name: str, options: argparse.Namespace) -> list[bool]:
    subject, out = SUBJECTS[name], options.out.resolve()
    model = options.shared / subject.file if subject.file else out / f"{name}.onnx"
    if name in TIMM and not model.exists():
        export(name, model)
    run, is_tiny = out / f"{name}-{options.command}-litert", name in ("resnet20", "mobilenet_v1")
    if not (run / "model.tflite").exists():
        words = [PROGRAM, options.command, model, "--data", out / subject.data, "--out", run]
        words += ["--force", "quant.target=litert", f"data.normalize={subject.normalize}"]
        subprocess.run([*map(str, words), *["quant.io=int8"] * is_tiny], check=True)
    verified = json.loads(subprocess.check_output([PROGRAM, "verify", run, "--json"]))
    print(name)
    key = next(key for key in ("top1", "ap", "agreement", "sqnr") if key in verified["metrics"])
    own, reported = verified["metrics"][key], verified["reported"][key]
    met = [check(f"{key} in LiteRT apart from {reported:.2f}", abs(own - reported), most=0.3)]
    written = Tflite(run / "model.tflite")
    if name != "yolov8n":
        met.append(check("float operators", len(written.operators(only_float=True)), most=0))

    training = sorted((out / subject.data).glob("**/train*/**/*.*[gG]"))
    images = subject.images(training[:: max(1, len(training) // PEER_IMAGES)][:PEER_IMAGES])
    sessions: dict[str, Session] = {"float": session_of(model), "ours": written}
    if options.onnx2tf and (
        peer := by_onnx2tf(options.onnx2tf, model, images, out / f"{name}-peer")
    ):
        sessions["onnx2tf"] = Tflite(peer)
    figures = scores(name, sessions, out)
    # Only the interpreter is timed, on the input that it was given last.
    files = {kind: own for kind, own in sessions.items() if isinstance(own, Tflite)}
    times = milliseconds({kind: own.again for kind, own in files.items()}, images[0], 4)
    print({kind: f"{figure:.2f}, {times.get(kind, 0):.3f} ms" for kind, figure in figures.items()})
    if name not in ("deit", "selfie"):
        met.append(check("points lost", max(0, figures["float"] - figures["ours"]), most=1.5))
    if "onnx2tf" in sessions:
        met.append(check("score", figures["ours"], figures["onnx2tf"]))
        met.append(check("speed over onnx2tf's", times["onnx2tf"] / times["ours"], 0.95))
    if is_tiny:
        some = labelled(subject, out, 10 if name == "resnet20" else 1)
        met += on_microcontrollers(run / "model.tflite", *some)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder of the data's archives and models")
    parser.add_argument("models", nargs="*", default=[*SUBJECTS])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--command", choices=["qat", "calibrate"], default="qat")
    parser.add_argument("--onnx2tf", type=Path, help="that program, in an environment of its own")
    options = parser.parse_args()
    extract(options.shared, options.out)
    print(cpu_name())
    met = [one for name in options.models for one in measure(name, options)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
