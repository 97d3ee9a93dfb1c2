"""Pictures of one colour each, and classifiers that need their own normalization to name it."""

import numpy as np
from PIL import Image

from support import Net

# Some differ only in strength, which tells one normalization from another.
COLOURS = {
    "brick": (170, 90, 90),
    "coal": (30, 30, 30),
    "flame": (235, 50, 45),
    "moss": (80, 160, 95),
    "sky": (60, 120, 230),
    "slate": (85, 85, 95),
    "snow": (230, 230, 220),
    "steel": (150, 165, 180),
}
NAMES = list(COLOURS)
NORMALIZATIONS = {
    "imagenet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "unit": ([0, 0, 0], [1, 1, 1]),
    "signed": ([0.5] * 3, [0.5] * 3),
    "raw": ([0, 0, 0], [1 / 255] * 3),
    "caffe": (np.array([123.68, 116.779, 103.939]) / 255, [1 / 255] * 3),
}


def write_swatches(folder, each, seed=0, names=NAMES, labelled=True):
    random = np.random.default_rng(seed)
    for name in names:
        for index in range(each):
            pixels = COLOURS[name] + random.normal(0, 6, 3) + random.normal(0, 5, (4, 4, 3))
            path = folder / (name if labelled else "") / f"{name}{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return folder


def nearest_colour(net, x, normalization, order="rgb", names=NAMES):
    """Adds the layers that give logits for the `names`, from pixels in that normalization."""
    mean, deviation = NORMALIZATIONS.get(str(normalization)) or normalization
    centres = (np.array([COLOURS[name] for name in names]) / 255 - mean) / deviation
    centres = centres[:, ::-1] if order == "bgr" else centres
    sharpness = 40 * np.mean(deviation) ** 2
    weights = net.constant(sharpness * centres[..., None, None], "colours.weight")
    bias = net.constant(-sharpness * np.square(centres).sum(1) / 2, "colours.bias")
    scores = net.node("Conv", x, weights, bias, name="colours")
    return net.node("Flatten", net.node("GlobalAveragePool", scores))


def bare_net(metadata=None):
    return Net(("N", 3, 4, 4), metadata=metadata or {})


def save_colour_model(path, normalization, order="rgb", metadata=None, names=NAMES):
    net = bare_net(metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    return net.save(path, nearest_colour(net, "x", normalization, order, names))
