"""Darknet's detectors in PyTorch, written from the cfg format. Tests compare with it too."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import nn

Section = dict[str, str]
ACTIVATIONS = {"leaky": lambda: nn.LeakyReLU(0.1, True), "mish": nn.Mish, "linear": nn.Identity}


def conv(filters: int, size: int = 3, stride: int = 1, extra: str = "") -> str:
    layout = f"filters={filters}\nsize={size}\nstride={stride}\npad=1"
    return f"[convolutional]\n{extra}\nbatch_normalize=1\n{layout}\nactivation=leaky\n"


def yolo(classes: int, mask: str, anchors: str, extra: str = "") -> str:
    last = f"[convolutional]\nfilters={3 * (5 + classes)}\nsize=1\nactivation=linear\n"
    return f"{last}[yolo]\nmask={mask}\nanchors={anchors}\nclasses={classes}\n{extra}\n"


def yolov3_tiny(classes: int, size: int = 416) -> str:
    anchors = "10,14,23,27,37,58,81,82,135,169,344,319"
    text = f"[net]\nwidth={size}\nheight={size}\nchannels=3\n"
    for filters in (16, 32, 64, 128, 256, 512):
        text += f"{conv(filters)}[maxpool]\nsize=2\nstride={2 if filters < 512 else 1}\n"
    text += conv(1024) + conv(256, 1) + conv(512) + yolo(classes, "3,4,5", anchors)
    text += f"[route]\nlayers=-4\n{conv(128, 1)}[upsample]\nstride=2\n[route]\nlayers=-1,8\n"
    return text + conv(256) + yolo(classes, "0,1,2", anchors)


def sections_of(text: str) -> list[Section]:
    parts = re.split(r"^\[(\w+)\]", re.sub(r"#.*| ", "", text), flags=re.MULTILINE)[1:]
    return [
        {"kind": kind, **dict(re.findall(r"(\w+)=(\S+)", body))}
        for kind, body in zip(parts[::2], parts[1::2], strict=True)
    ]


def numbers(section: Section, key: str) -> list[int]:
    return [int(field) for field in section[key].split(",")]


class Darknet(nn.Module):
    """Gives the raw grid of each [yolo] section. `classes` replaces the cfg's."""

    def __init__(self, text: str, classes: int | None = None) -> None:
        super().__init__()
        self.net, *self.sections = sections_of(text)
        self.heads = [section for section in self.sections if section["kind"] == "yolo"]
        self.layers = nn.ModuleList()
        widths = [3]
        for index, section in enumerate(self.sections):
            if classes and self.sections[(index + 1) % len(self.sections)]["kind"] == "yolo":
                section["filters"] = str(3 * (5 + classes))
            self.layers.append(self.layer(section, widths[-1]))
            width = int(section.get("filters", widths[-1]))
            if section["kind"] == "route":
                joined = sum(widths[1:][place] for place in numbers(section, "layers"))
                width = joined // int(section.get("groups", 1))
            widths.append(width)

    @staticmethod
    def layer(section: Section, inputs: int) -> nn.Module:
        size, stride = int(section.get("size", 1)), int(section.get("stride", 1))
        if section["kind"] == "upsample":
            return nn.Upsample(scale_factor=stride)
        if section["kind"] == "maxpool":
            if size == stride or size % 2:
                return nn.MaxPool2d(size, stride, (size - 1) // 2)
            return nn.Sequential(
                nn.ConstantPad2d((0, 1, 0, 1), -np.inf), nn.MaxPool2d(size, stride)
            )
        if section["kind"] != "convolutional":
            return nn.Identity()
        filters, normalizes = int(section["filters"]), section.get("batch_normalize") == "1"
        pad, groups = size // 2 * int(section.get("pad", 0)), int(section.get("groups", 1))
        return nn.Sequential(
            nn.Conv2d(inputs, filters, size, stride, pad, groups=groups, bias=not normalizes),
            nn.BatchNorm2d(filters) if normalizes else nn.Identity(),
            ACTIVATIONS[section["activation"]](),
        )

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        seen: list[torch.Tensor] = []
        for section, layer in zip(self.sections, self.layers, strict=True):
            if section["kind"] == "route":
                groups, group = int(section.get("groups", 1)), int(section.get("group_id", 0))
                parts = [seen[place] for place in numbers(section, "layers")]
                parts = [part.chunk(groups, 1)[group] for part in parts] if groups > 1 else parts
                x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            elif section["kind"] == "shortcut":
                x = x + seen[int(section["from"])]
            seen.append(x := layer(x))
        return [x for x, section in zip(seen, self.sections, strict=True) if section in self.heads]

    def anchors(self, head: Section) -> torch.Tensor:
        return torch.tensor(numbers(head, "anchors")).view(-1, 2)[numbers(head, "mask")].float()

    def save_weights(self, path: Path, layers: int | None = None) -> Path:
        tensors = []
        for section, layer in list(zip(self.sections, self.layers, strict=True))[:layers]:
            if section["kind"] != "convolutional":
                continue
            sums, norm = layer[:2]
            if sums.bias is None:
                tensors += [norm.bias, norm.weight, norm.running_mean, norm.running_var]
            tensors += [sums.weight] if sums.bias is None else [sums.bias, sums.weight]
        values = torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()
        path.write_bytes(np.array([0, 2, 5, 0, 0], np.int32).tobytes() + values.tobytes())
        return path
