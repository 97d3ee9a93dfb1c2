"""Times our QAT steps beside PyTorch's, on the same cores, model and batch, with the label loss."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

from running import PROGRAM
from workloads import CLASSES, RESNET18, RESNET20, Workload

TARGET = 3.0
RATE = 1e-4

# Runs a workload's steps once, and returns images a second.
Contender = Callable[[], float]


def pytorch(workload: Workload, quantized: bool) -> Contender:
    """PyTorch gets its batch ready in memory, and an untimed first step. We get neither."""
    images = torch.randn(workload.batch, 3, workload.size, workload.size)
    labels = torch.arange(workload.batch) % CLASSES
    model = workload.model().train()
    if quantized:
        model = prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (images,))
    optimizer = torch.optim.AdamW(model.parameters(), RATE)

    def run(steps: int = workload.steps) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        return steps * workload.batch / (time.perf_counter() - start)

    run(1)
    return run


def bitflock(workload: Workload, folder: Path) -> Contender:
    model = workload.export(folder / "model.onnx")
    data = workload.write_images(folder / "data", workload.batch * workload.steps)
    command = [str(PROGRAM), "qat", str(model), "--data", str(data), "--out", str(folder / "run")]
    command += [
        "--force",
        f"--threads={torch.get_num_threads()}",
        "train.distill=0",
        f"train.lr={RATE}",
    ]
    command += [f"train.batch={workload.batch}", f"train.steps={workload.steps}"]
    command += ["quant.images=16", "eval.images=0"]

    def run() -> float:
        subprocess.run(command, check=True, capture_output=True)
        return float(json.loads((folder / "run/summary.json").read_text())["images_per_second"])

    return run


def compare(workload: Workload, repeats: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "PyTorch float": pytorch(workload, quantized=False),
            "torch.ao QAT": pytorch(workload, quantized=True),
            "bitflock QAT": bitflock(workload, Path(folder)),
        }
        rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats)]
    print(f"{workload.name}, batch {workload.batch}, {torch.get_num_threads()} threads")
    medians = {}
    for name in contenders:
        speeds = [timed[name] for timed in rounds]
        medians[name] = statistics.median(speeds)
        print(f"  {name:14} {medians[name]:7.1f} images/s ({min(speeds):.1f} to {max(speeds):.1f})")
    ratio = medians["bitflock QAT"] / medians["torch.ao QAT"]
    print(f"  {ratio:.2f} times torch.ao QAT; the target is {TARGET}", flush=True)
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="interleaved runs of each contender")
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore")  # torch.ao announces its deprecation at every call
    ratios = [compare(workload, repeats) for workload in (RESNET20, RESNET18)]
    return 0 if min(ratios) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
