"""Times the calibration of ResNet-18 beside ONNX Runtime's and NNCF's."""

import argparse
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import quantization

from ours import Cost, check, measure, spread
from peers import peak_mebibytes
from workloads import RESNET18

IMAGES, BATCH = 500, 10
UNCORRECTED = ["quant.rounding=nearest", "quant.equalize=false", "quant.correct_bias=false"]
UNCORRECTED += ["quant.guard=false"]  # which would also hold out a fifth of the images
Feeds = list[dict[str, NDArray[np.float32]]]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self.feeds = feeds
        self.unread: Iterator[dict[str, NDArray[np.float32]]] = iter(feeds)

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        return next(self.unread, None)

    def __len__(self) -> int:
        return len(self.feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.unread = iter(self.feeds[start_index:end_index])


def by_onnxruntime(model: Path, feeds: Feeds) -> None:
    # In strides, or it would hold every activation of every image at once.
    quantization.quantize_static(
        model,
        model.with_name("theirs.onnx"),
        Reader(feeds),
        per_channel=True,
        calibrate_method=quantization.CalibrationMethod.Percentile,
        extra_options={"CalibStridedMinMax": 5},
    )


def by_nncf(model: Path, feeds: Feeds) -> None:
    import nncf

    nncf.quantize(onnx.load(model), nncf.Dataset(feeds), subset_size=len(feeds))


def time_peer(peer: Callable[[Path, Feeds], None], model: Path, data: Path) -> Cost:
    """Its images are decoded beforehand. Our time is that of the whole command."""
    logging.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    feeds = [{"x": part.numpy()} for part in RESNET18.read_images(data, IMAGES)[0].split(BATCH)]
    began = time.perf_counter()
    peer(model, feeds)
    return Cost(0, peak_mebibytes(), time.perf_counter() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each contender")
    repeats = parser.parse_args().repeats
    os.environ["NNCF_CI"] = "1"  # so it sends no telemetry
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        model = RESNET18.export(Path(folder) / "model.onnx", fold=True)
        data = RESNET18.write_images(Path(folder) / "data", IMAGES)
        words = ["calibrate", str(model), "--data", str(data), "--out", f"{folder}/run", "--force"]
        words.append("eval.images=0")

        def theirs(peer: Callable[[Path, Feeds], None]) -> Cost:
            with ProcessPoolExecutor(1, spawn) as fresh:
                return fresh.submit(time_peer, peer, model, data).result()

        contenders: dict[str, Callable[[], Cost]] = {
            "bitflock, mse alone": lambda: measure([*words, *UNCORRECTED]),
            "ONNX Runtime, percentile": lambda: theirs(by_onnxruntime),
            "NNCF, its default, without histograms": lambda: theirs(by_nncf),
            "bitflock's default, with corrections": lambda: measure(words),
        }
        rounds = [[run() for run in contenders.values()] for _ in range(repeats)]
    runs = list(zip(*rounds, strict=True))
    seconds = [[cost.seconds for cost in costs] for costs in runs]
    peaks = [max(cost.mebibytes for cost in costs) for costs in runs]
    for name, times, peak in zip(contenders, seconds, peaks, strict=True):
        print(f"{name}: {spread(times)} s, {peak:.0f} MiB")
    ratio = statistics.median(seconds[1]) / statistics.median(seconds[0])
    met = [
        check("speed over ONNX Runtime's", ratio, 5),
        check("our MiB", max(peaks[0], peaks[3]), most=953),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
