"""Checks that neither decoding nor the size of a dataset holds training back."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from ours import check, measure, spread, training, wait_for_first_step
from running import Running
from workloads import CLASSES, RESNET20, RESNET50

REPEATS = 3


def decoding_keeps_up(folder: Path) -> bool:
    model = RESNET50.export(folder / "model.onnx")
    data = RESNET50.write_images(folder / "photos", RESNET50.batch)
    words = training("qat", model, data, RESNET50.batch, 8, "train.distill=0")
    rounds = [
        [measure([*words, f"data.cache={size}"]).images_per_second for size in (0, 512)]
        for _ in range(REPEATS)
    ]
    files, cached = zip(*rounds, strict=True)
    print(f"resnet50 from JPEG files {spread(files)}, from the cache {spread(cached)} images/s")
    return check("files over cache", statistics.median(files) / statistics.median(cached), 0.85)


def copies_of(small: Path, folder: Path, count: int) -> Path:
    """So many files of their own, in class folders."""
    pictures = [file.read_bytes() for file in small.glob("train/*/*")]
    for label in range(CLASSES):
        (folder / "train" / str(label)).mkdir(parents=True)
    for index in range(count):
        path = folder / "train" / str(index % CLASSES) / f"image-{index:08}.png"
        path.write_bytes(pictures[index % len(pictures)])
    (folder / "val").symlink_to(small / "val")
    return folder


def more_images_cost_no_more(model: Path, small: Path) -> bool:
    counts = (5_000, 50_000)
    folders = [copies_of(small, small.with_name(str(count)), count) for count in counts]
    settings = ["train.distill=0", "data.cache=0"]
    rounds = [
        [measure(training("qat", model, data, RESNET20.batch, 40, *settings)) for data in folders]
        for _ in range(REPEATS)
    ]
    speeds, peaks = [], []
    for count, costs in zip(counts, zip(*rounds, strict=True), strict=True):
        speeds.append([cost.images_per_second for cost in costs])
        peaks.append(statistics.median(cost.mebibytes for cost in costs))
        print(f"resnet20 on {count} images: {spread(speeds[-1])} images/s, {peaks[-1]:.0f} MiB")
    ratio = statistics.median(speeds[1]) / statistics.median(speeds[0])
    met = [check("speed with ten times the images", ratio, 0.9)]
    return all([*met, check("memory with ten times the images", peaks[1] / peaks[0], most=1.1)])


def a_million_files_start_soon(model: Path, small: Path) -> bool:
    data = copies_of(small, small.with_name("million"), 1_000_000)
    words = ["qat", str(model), "--data", str(data), "--out", str(data.with_name("large run"))]
    began = time.perf_counter()
    with Running(*words, environment={"LD_PRELOAD": ""}) as run:
        wait_for_first_step(run, words)
    return check("seconds to train on a million files", time.perf_counter() - began, most=30)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        met = [decoding_keeps_up(Path(name))]
        model = RESNET20.export(Path(name) / "model.onnx")
        small = RESNET20.write_images(Path(name) / "small", 1000)
        met += [more_images_cost_no_more(model, small), a_million_files_start_soon(model, small)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
