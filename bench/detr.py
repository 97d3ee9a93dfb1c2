"""facebook/detr-resnet-50 on COCO images: our AP in float and in int8, beside that of the same
files in ONNX Runtime, decoded by Hugging Face's processor and scored by pycocotools."""

import argparse
import json
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from coco_boxes import Scoring
from PIL import Image
from runtimes import session_of
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from ours import check
from running import PROGRAM

NAME = "facebook/detr-resnet-50"
SIDE = 512


class Exported(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.detr = AutoModelForObjectDetection.from_pretrained(NAME)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.detr(pixel_values=pixels)
        return outputs.logits, outputs.pred_boxes


def judged(model: Path, processor: Any, scoring: Scoring) -> float:
    session, found = session_of(model, threads=0), []
    for number, file in enumerate(scoring.files):
        image = Image.open(file).convert("RGB")
        inputs = processor(image, size={"height": SIDE, "width": SIDE}, return_tensors="np")
        logits, boxes = map(torch.from_numpy, session(inputs["pixel_values"]))
        outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
        (own,) = processor.post_process_object_detection(outputs, 0.001, [image.size[::-1]])
        own["boxes"][:, 2:] -= own["boxes"][:, :2]
        for box, score, label in zip(own["boxes"], own["scores"], own["labels"], strict=True):
            entry = {"bbox": box.tolist(), "score": float(score), "category_id": int(label)}
            found.append(entry | {"image_id": number})
    return float(scoring.precisions_of(found)[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="with images/ and annotations/")
    parser.add_argument("--out", type=Path, required=True, help="files in it are used again")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    model, run = options.out / "model.onnx", options.out / "int8"
    processor = AutoImageProcessor.from_pretrained(NAME)
    if not model.exists():
        network = Exported().eval()
        for part in (processor, network.detr.config):
            part.save_pretrained(options.out)
        torch.onnx.export(network, (torch.zeros(1, 3, SIDE, SIDE),), model, dynamo=False)
    if not (run / "model.onnx").exists():
        words = [PROGRAM, "calibrate", model, "--data", options.coco, "--out", run, "--force"]
        subprocess.run(list(map(str, words)), check=True)
    summary = json.loads((run / "summary.json").read_text())
    scoring = Scoring([(options.coco, "val2017")])
    exact, int8 = (judged(file, processor, scoring) for file in (model, run / "model.onnx"))
    met = [
        check(
            f"our float AP, beside {exact:.2f}", summary["baseline"]["ap"], exact - 0.3, exact + 0.3
        ),
        check(f"our int8 AP, beside {int8:.2f}", summary["metrics"]["ap"], int8 - 0.3, int8 + 0.3),
        check("points lost", max(0, exact - int8), most=1.5),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
