"""Training and decoding of codecs, against CompressAI's on the same CPU."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from compressai import losses, zoo
from PIL import Image
from torchvision import transforms

from ours import check, measure, output_and_mebibytes, spread
from workloads import RESNET18

BATCH, ROUNDS = 8, 3


def their_training(tuned: bool) -> float:
    """In images a second, which are ready in memory. The first step is not timed."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = zoo.mbt2018_mean(3).to(memory_format=layout)
    images = torch.rand(BATCH, 3, 256, 256).to(memory_format=layout)
    optimizer, loss = torch.optim.Adam(model.parameters(), 1e-4), losses.RateDistortionLoss(0.0067)
    for _ in range(2):
        began = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=tuned):
            outputs = model(images)
        outputs["x_hat"] = outputs["x_hat"].float()
        (loss(outputs, images)["loss"] + model.aux_loss()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return BATCH / (time.perf_counter() - began)


def our_training(data: Path, *settings: str) -> float:
    words = ["train", "zoo:mbt2018-mean", "--data", str(data), "--out", str(data.parent / "run")]
    words += ["--force", f"train.batch={BATCH}", "train.steps=3", "eval.images=0", *settings]
    return measure(words).images_per_second


def compare_training(data: Path) -> bool:
    tools: dict[str, Callable[[], float]] = {
        "CompressAI": lambda: their_training(False),
        "CompressAI, channels-last and bfloat16": lambda: their_training(True),
        "bitflock": lambda: our_training(data),
        "bitflock, float32": lambda: our_training(data, "train.precision=float32"),
    }
    rounds = [{name: tool() for name, tool in tools.items()} for _ in range(ROUNDS)]
    for name in tools:
        print(f"{name}: {spread([speeds[name] for speeds in rounds])} images a second")
    ratio = statistics.median(speeds["bitflock"] / speeds["CompressAI"] for speeds in rounds)
    return check("training, as a multiple of CompressAI's speed", ratio, least=1.5)


def compare_decoding(data: Path) -> bool:
    """An image of Kodak's size. Ours is decoded on one thread, and theirs may use all."""
    folder = data.parent / "one"
    folder.mkdir()
    image = Image.open(next(data.glob("val/*/*"))).resize((768, 512))
    image.save(folder / "image.png")
    model = zoo.mbt2018(3).eval()
    model.update()
    torch.save(model.state_dict(), data.parent / "mbt2018.pth")
    words = ["eval", str(data.parent / "mbt2018.pth"), "--data", str(folder), "--json"]
    pairs = []
    with torch.no_grad():
        coded = model.compress(transforms.ToTensor()(image)[None])
        for _ in range(ROUNDS):
            began = time.perf_counter()
            model.decompress(coded["strings"], coded["shape"])
            theirs = time.perf_counter() - began
            pairs.append((theirs, json.loads(output_and_mebibytes(words)[0])["decode_seconds"]))
    for name, seconds in zip(("CompressAI", "bitflock"), zip(*pairs, strict=True), strict=True):
        print(f"{name}: {spread([1000 * each for each in seconds])} ms to decode")
    ratio = statistics.median(theirs / ours for theirs, ours in pairs)
    return check("decoding mbt2018, as a multiple of CompressAI's speed", ratio, least=3)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        data = RESNET18.write_images(Path(name) / "data", 3 * BATCH)
        return int(not all([compare_training(data), compare_decoding(data)]))


if __name__ == "__main__":
    sys.exit(main())
