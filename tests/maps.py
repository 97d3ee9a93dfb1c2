"""Generated scenes with masks, depth and motion, small segmenters, and scores by NumPy."""

import numpy as np
from PIL import Image

from support import Net

HEIGHT, WIDTH = 32, 48
NAMES = ["ground", "blue", "green", "red"]
COLOURS = np.uint8([(100, 100, 100), (40, 40, 230), (40, 230, 40), (230, 40, 40)])


def scene(random):
    """A rectangle in each half. The taller, the nearer; some have moved since the frame before."""
    ground = random.integers(70, 130, (HEIGHT, WIDTH, 3), np.uint8)
    image, previous = ground.copy(), ground.copy()
    masks, motion = np.zeros((2, HEIGHT, WIDTH), np.uint8)
    depth = np.full((HEIGHT, WIDTH), 40.0)
    for start in (0, WIDTH // 2):
        label, (height, width) = random.integers(1, 4), random.integers(12, 22, 2)
        top, left = random.integers(HEIGHT - height), start + random.integers(WIDTH // 2 - width)
        place = np.s_[top : top + height, left : left + width]
        image[place], masks[place], depth[place] = COLOURS[label], label, 200 / height
        motion[place] = moves = random.integers(2)
        previous[np.s_[:2, left : left + width] if moves else place] = COLOURS[label]
    masks[:, :2] = 255
    depth[random.random(depth.shape) < 0.5] = 0
    stored = np.rint(256 * depth).astype(np.uint16)
    return {
        "images": image,
        "previous": previous,
        "masks": masks,
        "motion": 255 * motion,
        "depth": stored,
    }


def scenes(count, seed):
    random = np.random.default_rng(seed)
    return {f"{seed}{index:03}": scene(random) for index in range(count)}


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)
    return path


def write_scenes(root, named, **patterns):
    """Each part of a scene goes to its pattern, with the scene's name for {}."""
    for name, parts in named.items():
        for part, pattern in patterns.items():
            if part in parts:
                save(root / pattern.replace("{}", name), parts[part])
    return root


def write_dataset(root, parts, **splits):
    for split, named in splits.items():
        write_scenes(
            root, named, **{part: f"{split}/{part}/{{}}.png" for part in ("images", *parts)}
        )
    return root


def as_input(named, part="images"):
    pixels = np.stack([parts[part] for parts in named.values()]).astype(np.float32) / 255
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def ious(found, masks, classes):
    """In percent, for the classes that occur."""
    found, masks = (np.asarray(labels, int)[np.asarray(masks) != 255] for labels in (found, masks))
    confusion = np.bincount(classes * masks + found, minlength=classes**2).reshape(classes, -1)
    either = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    return 100 * confusion.diagonal()[either > 0] / either[either > 0]


def save_segmenter(path, classes=4, nhwc=False, stride=1, end=None):
    net = Net(("N", HEIGHT, WIDTH, 3) if nhwc else ("N", 3, HEIGHT, WIDTH))
    x = net.node("Transpose", "x", perm=[0, 3, 1, 2]) if nhwc else "x"
    x = net.node("Relu", net.conv(x, 3, 16, "stem", stride=stride))
    x = net.conv(x, 16, classes, "head", 1)
    if nhwc:
        x = net.node("Transpose", x, perm=[0, 2, 3, 1])
    if end is not None:
        x = net.node(end, x, **({} if end == "Sigmoid" else {"axis": 3 if nhwc else 1}))
    return net.save(path, net.node("Cast", x, to=1) if end == "ArgMax" else x)
