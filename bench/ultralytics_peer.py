"""Ultralytics as a peer and a judge: it trains from an ONNX file's weights, and scores files."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx.numpy_helper import to_array

from running import BUILD


def yolo(model: Path | str, task: str | None = None) -> Any:
    # Else it would look for the internet, report its use and install packages.
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    os.environ.setdefault("YOLO_CONFIG_DIR", str(BUILD))
    import ultralytics

    ultralytics.utils.torch_utils.NUM_THREADS = os.cpu_count()  # else it leaves a core idle
    return ultralytics.YOLO(model, task)


def checkpoint(layout: str, source: Path, images: torch.Tensor, file: Path) -> Path:
    """That network with those of the file's weights that it has names for. Each folded batch
    normalization gets the images' statistics, and the scale and shift that undo them."""
    theirs, exported = yolo(f"{layout}.yaml"), onnx.load(source)
    network = theirs.model.eval()
    stored = {one.name: torch.tensor(to_array(one)) for one in exported.graph.initializer}
    # An end-to-end export lacks the one-to-many head, which starts as a copy of the other.
    stored |= {name.replace("one2one_", ""): value for name, value in stored.items()}

    def restore(bias: torch.Tensor) -> Any:
        def hook(norm: Any, inputs: tuple[torch.Tensor]) -> None:
            norm.running_var, norm.running_mean = torch.var_mean(inputs[0], (0, 2, 3))
            norm.weight.copy_((norm.running_var + norm.eps).sqrt())
            norm.bias.copy_(bias + norm.running_mean)

        return hook

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for name, weight in network.named_parameters():
            if name in stored and stored[name].shape == weight.shape:
                weight.copy_(stored[name])
        for name, block in network.named_modules():
            if hasattr(block, "bn") and f"{name}.conv.bias" in stored:
                hook = restore(stored[f"{name}.conv.bias"])
                hooks.enter_context(block.bn.register_forward_pre_hook(hook))
        network(images)
    theirs.save(file)
    return file


def export(start: Path, size: int) -> Path:
    return Path(yolo(start).export(format="onnx", imgsz=size, simplify=False))


def figures(results: Any) -> dict[str, float]:
    """By our names."""
    found: dict[str, float] = {}
    for prefix, part in (("", "box"), ("mask_", "seg"), ("keypoint_", "pose")):
        if own := getattr(results, part, None):
            found |= {f"{prefix}ap": 100 * own.map, f"{prefix}ap50": 100 * own.map50}
    return found


def train(start: Path, data: Path, out: Path, **options: object) -> dict[str, float]:
    """The figures of its best epoch, and the seconds."""
    theirs = yolo(start)
    began = time.perf_counter()
    results = theirs.train(
        data=data, project=out.parent, name=out.name, exist_ok=True, plots=False, **options
    )
    return figures(results) | {"seconds": time.perf_counter() - began}


def validate(model: Path, data: Path, task: str, **options: object) -> dict[str, float]:
    """As `yolo val` does."""
    folder = {"project": data.parent, "name": "scored", "exist_ok": True}
    return figures(yolo(model, task).val(data=data, plots=False, **folder, **options))
