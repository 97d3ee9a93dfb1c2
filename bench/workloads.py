"""Models and images for the benchmarks. Speed and memory do not depend on what they show."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn

CLASSES = 10


def conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = (outputs - inputs) // 2
        stride = 2 if self.added else 1
        self.body = nn.Sequential(
            conv_norm(inputs, outputs, stride), nn.ReLU(), conv_norm(outputs, outputs)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = x
        if self.added:
            shortcut = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added))
        return nn.functional.relu(self.body(x) + shortcut)


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Block, widths[:-1], widths[1:])
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)]
    return nn.Sequential(conv_norm(3, 16), nn.ReLU(), *blocks, *head)


@dataclass(frozen=True)
class Workload:
    name: str
    size: int
    batch: int
    steps: int

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        if self.name == "resnet20":
            return resnet20()
        return torchvision.models.get_model(self.name, num_classes=CLASSES)

    def export(self, path: Path) -> Path:
        model = self.model()
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            for _ in range(20):  # real statistics, so that no activation is degenerate
                model(torch.randn(4, 3, self.size, self.size))
            example = (torch.zeros(1, 3, self.size, self.size),)
            torch.onnx.export(
                model.eval(),
                example,
                path,
                input_names=["x"],
                dynamic_axes={"x": [0]},
                dynamo=False,
            )
        return path

    def write_images(self, folder: Path, count: int) -> Path:
        """Smooth random pictures in class folders: PNG if they are small, else JPEG."""
        random = np.random.default_rng(0)
        suffix = "png" if self.size <= 64 else "jpg"
        for split, images in (("train", count), ("val", CLASSES)):
            for index in range(images):
                path = folder / split / str(index % CLASSES) / f"{index}.{suffix}"
                path.parent.mkdir(parents=True, exist_ok=True)
                coarse = random.integers(0, 256, (self.size // 4, self.size // 4, 3), np.uint8)
                Image.fromarray(coarse).resize((self.size, self.size)).save(path)
        return folder


RESNET20 = Workload("resnet20", size=32, batch=128, steps=20)
RESNET18 = Workload("resnet18", size=224, batch=32, steps=5)
