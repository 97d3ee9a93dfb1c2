"""Clustering ResNet-18: the whole command, and one iteration against Faiss's k-means."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import faiss
import numpy as np
import numpy.typing as npt
import onnx
import torchvision
from onnx import numpy_helper

from ours import check, measure, output_and_mebibytes, spread
from workloads import RESNET18, export

FEW, MANY = 5, 45
THREADS = 2


def seconds_of(model: Path, data: Path, *settings: str) -> float:
    words = ["codebook", str(model), "--data", str(data), "--out", str(model.parent / "run")]
    words += ["--force", f"--threads={THREADS}", "train.steps=0", "eval.images=0", "task=distill"]
    return measure([*words, *settings]).seconds


def our_iteration(model: Path, data: Path) -> float:
    """With the default metric. All else that the command does is the same in both runs."""
    rest = ["codebook.permute=false", "codebook.refresh=false", "codebook.images=8"]
    few, many = (seconds_of(model, data, f"codebook.iterations={n}", *rest) for n in (FEW, MANY))
    return (many - few) / (MANY - FEW)


def problems_of(model: Path) -> list[tuple[npt.NDArray[np.float32], int]]:
    """The blocks of each layer that the last run has clustered, and its number of codewords."""
    facts = output_and_mebibytes(["inspect", str(model.parent / "run/model.onnx"), "--json"])[0]
    weights = {w.name: numpy_helper.to_array(w) for w in onnx.load(model).graph.initializer}
    return [
        (weights[layer["weights"]].reshape(-1, layer["block"]), layer["codewords"])
        for layer in json.loads(facts)["layers"]
        if "block" in layer
    ]


def faiss_iteration(problems: list[tuple[npt.NDArray[np.float32], int]]) -> float:
    def seconds(iterations: int) -> float:
        began = time.perf_counter()
        for blocks, count in problems:
            every = {"min_points_per_centroid": 1, "max_points_per_centroid": len(blocks)}
            faiss.Kmeans(blocks.shape[1], count, niter=iterations, **every).train(blocks)
        return time.perf_counter() - began

    faiss.omp_set_num_threads(THREADS)
    return (seconds(MANY) - seconds(FEW)) / (MANY - FEW)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        model, data = Path(name) / "model.onnx", RESNET18.write_images(Path(name) / "data", 256)
        export(torchvision.models.resnet18(), RESNET18.size, model)
        whole = seconds_of(model, data)
        problems = problems_of(model)
        pairs = [(our_iteration(model, data), faiss_iteration(problems)) for _ in range(3)]
    for tool, seconds in zip(("bitflock", "Faiss"), zip(*pairs, strict=True), strict=True):
        print(f"{tool}: {spread([1000 * each for each in seconds])} ms an iteration")
    ratio = statistics.median(theirs / ours for ours, theirs in pairs)
    met = [check("seconds for 100 iterations", whole, most=120), check("to Faiss", ratio, least=1)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
