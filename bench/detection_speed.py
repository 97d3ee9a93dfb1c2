"""Float training of a detector, against the same network, augmentation and loss in PyTorch.

It takes YOLOv3-tiny, and any Darknet cfg files that are given as arguments.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional
from torchvision.ops import box_convert, box_iou, complete_box_iou_loss

from darknet import Darknet, yolov3_tiny
from ours import check, measure, spread

IMAGES, CLASSES, BATCH, STEPS, ROUNDS = 48, 3, 16, 6, 3
Labels = npt.NDArray[np.float64]  # class, left, top, right, bottom
RANDOM = np.random.default_rng(0)


def write_data(folder: Path) -> Path:
    folder.mkdir()
    for index in range(IMAGES):
        coarse = RANDOM.integers(0, 256, (120, 160, 3), np.uint8)
        cv2.imwrite(str(folder / f"{index}.jpg"), cv2.resize(coarse, (640, 480)))
        boxes = np.hstack([RANDOM.uniform(0.15, 0.85, (12, 2)), RANDOM.uniform(0.05, 0.3, (12, 2))])
        labels = np.hstack([RANDOM.integers(0, CLASSES, (12, 1)), boxes])
        np.savetxt(folder / f"{index}.txt", labels, "%g")
    return folder


class Mosaics:
    """Mosaic, scale, shift, flip and colour in OpenCV, from images that are resized in memory."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size, self.height = size, size * 3 // 4
        files = sorted(folder.glob("*.jpg"))
        self.images = [cv2.resize(cv2.imread(str(file)), (size, self.height)) for file in files]
        self.labels = [np.loadtxt(file.with_suffix(".txt")) for file in files]
        for labels in self.labels:
            centres, halves = labels[:, 1:3].copy(), labels[:, 3:] / 2
            labels[:, 1:] = np.hstack([centres - halves, centres + halves])
            labels[:, 1:] *= [size, self.height] * 2

    def draw(self) -> tuple[torch.Tensor, Labels]:
        size, picks = self.size, RANDOM.integers(0, IMAGES, 4)
        canvas = cv2.vconcat(
            [cv2.hconcat([self.images[i] for i in row]) for row in picks.reshape(2, 2)]
        )
        corners = [(0, 0), (size, 0), (0, self.height), (size, self.height)]
        labels = np.vstack(
            [self.labels[i] + [0, *at, *at] for i, at in zip(picks, corners, strict=True)]
        )
        scale = RANDOM.uniform(0.6, 1.4) * np.array([RANDOM.choice([-1, 1]), 1])
        shift = RANDOM.uniform(0, size, 2) - scale * [size, self.height]
        motion = np.column_stack([np.diag(scale), shift])
        image = cv2.warpAffine(canvas, motion, (size, size), borderValue=(114, 114, 114))
        gains = 1 + RANDOM.uniform(-1, 1, 3) * [0.015, 0.6, 0.35]
        table = (np.arange(256)[:, None, None] * gains).clip(0, 255).astype(np.uint8)
        image = cv2.cvtColor(
            cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), table), cv2.COLOR_HSV2RGB
        )
        moved = np.sort(labels[:, 1:].reshape(-1, 2, 2) * scale + shift, 1).clip(0, size)
        labels[:, 1:] = moved.reshape(-1, 4)
        return torch.from_numpy(image), labels[(moved[:, 1] - moved[:, 0]).min(1) >= 2]


def loss_of(
    model: Darknet, grids: list[torch.Tensor], labels: list[Labels], size: int
) -> torch.Tensor:
    owners = torch.cat([torch.full([len(own)], i) for i, own in enumerate(labels)])
    truths = torch.from_numpy(np.vstack(labels)).float()
    centres, sides = box_convert(truths[:, 1:], "xyxy", "cxcywh").split(2, 1)
    total = torch.zeros(())
    for head, grid in zip(model.heads, grids, strict=True):
        rows = grid.float().unflatten(1, (3, -1)).permute(0, 1, 3, 4, 2)
        anchors, stride = model.anchors(head), size / grid.shape[-1]
        likeness = box_iou(functional.pad(sides, (2, 0)), functional.pad(anchors, (2, 0)))
        truth, anchor = (likeness > 0.25).nonzero(as_tuple=True)
        cells = (centres[truth] / stride).long()
        place = (owners[truth], anchor, cells[:, 1], cells[:, 0])
        found = rows[place]
        boxes = torch.cat(
            [(found[:, :2].sigmoid() + cells) * stride, found[:, 2:4].exp() * anchors[anchor]], 1
        )
        errors = complete_box_iou_loss(box_convert(boxes, "cxcywh", "xyxy"), truths[truth, 1:])
        objects = torch.zeros(rows.shape[:-1]).index_put_(place, (1 - errors.detach()).clamp(0))
        classes = functional.one_hot(truths[truth, 0].long(), CLASSES).float()
        total = total + 4 * errors.sum()
        for logits, targets in ((rows[..., 4], objects), (found[:, 5:], classes)):
            total = total + functional.binary_cross_entropy_with_logits(
                logits, targets, reduction="sum"
            )
    return total / len(labels)


def in_pytorch(cfg: str, data: Path, layout: torch.memory_format, bfloat16: bool) -> float:
    """Images a second, after an untimed first step."""
    model = Darknet(cfg, CLASSES).to(memory_format=layout)
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
    )
    size = int(model.net["width"])
    mosaics = Mosaics(data, size)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    began = 0.0
    for step in range(1 + STEPS // 2):
        began = time.perf_counter() if step == 1 else began
        images, labels = zip(*(mosaics.draw() for _ in range(BATCH)), strict=True)
        batch = torch.stack(images).permute(0, 3, 1, 2).contiguous(memory_format=layout) / 255
        with torch.autocast("cpu", enabled=bfloat16):
            grids = model(batch)
        loss_of(model, grids, list(labels), size).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
    return STEPS // 2 * BATCH / (time.perf_counter() - began)


def compare(name: str, cfg: str, folder: Path) -> bool:
    (folder / "model.cfg").write_text(cfg)
    data = write_data(folder / "data")
    words = ["train", str(folder / "model.cfg"), "--data", str(data), "--out", str(folder / "run")]
    words += ["--force", f"train.steps={2 * STEPS}", "eval.split=train", "eval.images=0"]
    rows: dict[str, Callable[[], float]] = {
        "PyTorch": lambda: in_pytorch(cfg, data, torch.contiguous_format, False),
        "PyTorch, channels-last": lambda: in_pytorch(cfg, data, torch.channels_last, False),
        "PyTorch, channels-last and bfloat16": lambda: in_pytorch(
            cfg, data, torch.channels_last, True
        ),
        "bitflock": lambda: measure(words).images_per_second,
        "bitflock, bfloat16": lambda: (
            measure([*words, "train.precision=bfloat16"]).images_per_second
        ),
    }
    rounds = [{row: run() for row, run in rows.items()} for _ in range(ROUNDS)]
    print(f"{name}, in images a second")
    for row in rows:
        print(f"  {row:<38}{spread([speeds[row] for speeds in rounds])}")
    ratio = statistics.median(speeds["bitflock"] / speeds["PyTorch"] for speeds in rounds)
    return check(f"{name}, as a multiple of PyTorch's speed", ratio, least=1.5)


def main() -> int:
    models = {"YOLOv3-tiny": yolov3_tiny(CLASSES)}
    models |= {Path(file).stem: Path(file).read_text() for file in sys.argv[1:]}
    met = []
    for name, cfg in models.items():
        with tempfile.TemporaryDirectory() as folder:
            met.append(compare(name, cfg, Path(folder)))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
