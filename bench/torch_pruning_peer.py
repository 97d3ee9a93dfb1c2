"""ResNet-20 in Torch-Pruning, as its own CIFAR recipe prunes and fine-tunes."""

import math
import time
from pathlib import Path

import numpy as np
import onnx
import torch
import torch_pruning
from onnx import numpy_helper
from PIL import Image
from torch import nn
from torch.nn import functional

BATCH = 128


def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = (outputs - inputs) // 2
        self.first = layer(inputs, outputs, 2 if self.added else 1)
        self.second = layer(outputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = self.second(self.first(x).relu())
        if self.added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added))
        result: torch.Tensor = (branch + x).relu()
        return result


def resnet20(file: Path) -> nn.Sequential:
    """With the weights of an ONNX file that has kept its batch normalization."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Block, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    model = nn.Sequential(layer(3, 16), nn.ReLU(), *blocks, *head)
    graph = onnx.load(file).graph
    tensors = {one.name: torch.tensor(numpy_helper.to_array(one)) for one in graph.initializer}
    layers = [one for one in graph.node if one.op_type in ("Conv", "BatchNormalization", "Gemm")]
    names = [name for name in model.state_dict() if "num_batches" not in name]
    values = [tensors[name] for one in layers for name in one.input[1:]]
    model.load_state_dict(dict(zip(names, values, strict=True)), strict=False)
    return model


def load(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    classes, files = sorted(folder.iterdir()), sorted(folder.glob("*/*"))
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files]) / 255
    images = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    labels = [classes.index(file.parent) for file in files]
    return torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2), torch.tensor(labels)


def shifted(images: torch.Tensor) -> torch.Tensor:
    padded = functional.pad(images, (4, 4, 4, 4))
    draws = zip(padded, torch.randint(9, (len(images), 3)).tolist(), strict=True)
    crops = [
        (one.flip(2) if turn % 2 else one)[:, y : y + 32, x : x + 32] for one, (y, x, turn) in draws
    ]
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)


def top1(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    with torch.no_grad():
        answers = torch.cat([model.eval()(part).argmax(1) for part in images.split(200)])
    return 100 * float((answers == labels).float().mean())


def prune(model: nn.Sequential, keep: float) -> None:
    example = torch.zeros(1, 3, 32, 32)
    # It cannot follow the shortcuts' padding, so the residual sums stay whole.
    whole = [model[0], model[-1], *(block.second for block in model if isinstance(block, Block))]
    pruner = torch_pruning.pruner.GroupNormPruner(
        model.eval(),
        example,
        importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
        global_pruning=True,
        iterative_steps=400,
        pruning_ratio=1.0,
        ignored_layers=whole,
    )
    budget = keep * torch_pruning.utils.count_ops_and_params(model, example)[0]
    while torch_pruning.utils.count_ops_and_params(model, example)[0] > budget:
        pruner.step()


def pruned_top1(file: Path, data: Path, keep: float, seconds: float) -> float:
    """It gets all of the `seconds` for fine-tuning, and the labels."""
    torch.manual_seed(0)
    model, (images, labels), scored = resnet20(file), load(data / "train"), load(data / "val")
    if top1(model, scored[0][::10], scored[1][::10]) < 90:
        raise RuntimeError(f"the weights of {file} do not fit")
    prune(model, keep)
    model.train().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    began = time.perf_counter()
    while (done := (time.perf_counter() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * done))
        picks = torch.randint(len(images), (BATCH,))
        optimizer.zero_grad()
        functional.cross_entropy(model(shifted(images[picks])), labels[picks]).backward()
        optimizer.step()
    return top1(model, *scored)
