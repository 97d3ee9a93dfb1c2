"""Tiny detectors of DETR's kinds with seeded weights, and what they find by ONNX Runtime."""

import warnings

import numpy as np
import torch
from torch import nn

from support import outputs_in_onnxruntime

SIDE, WIDTH, QUERIES, MOST = 64, 32, 12, 20
KINDS = ["detr", "rtdetr", "rtdetr-picked"]


class Decoder(nn.Module):
    """`detr` has learnt queries, a pixel mask and a class for no object. `rtdetr` picks its queries
    and samples the map. `rtdetr-picked` also ends in a top-k, as Ultralytics exports it."""

    def __init__(self, kind, classes):
        super().__init__()
        self.kind, self.classes = kind, classes
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, WIDTH, 2, 2))
        self.learnt = nn.Parameter(torch.randn(1, QUERIES, WIDTH))
        self.places = nn.Parameter(torch.randn(1, 64, WIDTH) / 8)
        self.rank, self.box = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 4)
        self.mix, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, classes + (kind == "detr"))
        with torch.no_grad():
            self.score.bias -= 2
            self.score.bias[classes:] = 3

    def forward(self, pixels, mask=None):
        features = self.stem(pixels)
        if mask is not None:
            features = features * mask[:, None].float()
        tokens = features.flatten(2).transpose(1, 2) + self.places
        queries = self.learnt
        if self.kind != "detr":
            best = self.rank(tokens).topk(QUERIES, 1).indices
            queries = tokens.gather(1, best.expand(-1, -1, WIDTH))
            grid = queries[:, :, None, :2].tanh()
            sampled = nn.functional.grid_sample(features, grid, align_corners=False)
            queries = 4 * queries + sampled[..., 0].transpose(1, 2)
        found = self.mix(queries + (queries @ tokens.transpose(1, 2)).softmax(2) @ tokens)
        logits, boxes = self.score(found), (self.box(found) - torch.tensor([0, 0, 1, 1])).sigmoid()
        if self.kind != "rtdetr-picked":
            return logits, boxes
        scores, pairs = logits.sigmoid().flatten(1).topk(MOST)
        boxes = boxes.gather(1, (pairs // self.classes)[..., None].expand(-1, -1, 4))
        return torch.cat([boxes, scores[..., None], (pairs % self.classes)[..., None].float()], 2)


def export(kind, file, classes=3):
    torch.manual_seed(0)
    inputs = {"pixel_values": torch.zeros(1, 3, SIDE, SIDE)}
    if kind == "detr":
        inputs["pixel_mask"] = torch.ones(1, 8, 8, dtype=torch.int64)
    with warnings.catch_warnings(action="ignore"):
        model = Decoder(kind, classes).eval()
        torch.onnx.export(model, (*inputs.values(),), file, dynamo=False, input_names=[*inputs])
    return file


def found_by(kind, file, image):
    """Rows of a box as COCO has it, a score and a class, the best first."""
    feeds = {"pixel_values": np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255}
    if kind == "detr":
        feeds["pixel_mask"] = np.ones((1, 8, 8), np.int64)
    rows, *others = (torch.tensor(output[0]) for output in outputs_in_onnxruntime(file, feeds))
    if kind == "detr":
        rows = torch.column_stack([others[0], *rows.softmax(1)[:, :-1].max(1)])
    elif kind == "rtdetr":
        scores, pairs = rows.sigmoid().flatten().topk(QUERIES)
        rows = torch.column_stack([others[0][pairs // 3], scores, pairs % 3])
    starts, ends = ((rows[:, :2] + side * rows[:, 2:4]).clamp(0, 1) * SIDE for side in (-0.5, 0.5))
    rows = torch.column_stack([starts, ends - starts, rows[:, 4:]])
    return rows[rows[:, 4].argsort(descending=True)].tolist()
