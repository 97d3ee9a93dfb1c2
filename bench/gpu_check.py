#!/usr/bin/env python3
"""Checks the packed bitflock on this machine's GPUs. It needs only PyTorch 2.11."""

import argparse
import json
import lzma
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

from resnet import resnet50

HERE = Path(__file__).resolve().parent
RECIPE = """
train: {steps: 30, batch: 40, slice: 8}
stages: [train, calibrate, qat]
"""


@dataclass(frozen=True)
class Timing:
    batch: int
    warm_steps: int
    steps: int
    rounds: int


def timing_on(device: str) -> Timing:
    if device == "cpu":
        return Timing(batch=4, warm_steps=1, steps=2, rounds=1)
    fitting = torch.cuda.mem_get_info()[1] // 280_000_000  # images, in torch.ao
    return Timing(min(128, fitting // 16 * 16), warm_steps=8, steps=30, rounds=3)


def run(program: str, *words: object) -> str:
    libraries = [HERE / "lib", Path(torch.__file__).parent / "lib"]
    libraries += sorted(Path(torch.__file__).parent.parent.glob("nvidia/*/lib"))
    paths = [*map(str, libraries), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    variables = {"LD_LIBRARY_PATH": ":".join(paths)}
    variables |= dict.fromkeys(("OPAL_DESTDIR", "PMIX_DESTDIR"), str(HERE / "mpi"))
    command = [str(word) for word in (HERE / "bin" / program, *words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(command)}\n{done.stdout[-4000:]}{done.stderr[-2000:]}")
    return done.stdout


def test_kernels() -> str:
    lines = run("gpu_tests", "--gtest_brief=1").splitlines()
    return "; ".join(line for line in lines if not line.startswith("[=="))


def test_same_bytes(device: str, folder: Path) -> str:
    (folder / "recipe.yaml").write_text(RECIPE)
    # Three workers share GPUs unless there are three; one for each GPU use NCCL.
    counts = [1, 1, 3, max(2, torch.cuda.device_count())]
    for index, workers in enumerate(counts):
        words = ["--model=zoo:resnet20", "--data", HERE / "small", "--out", folder / str(index)]
        run("bitflock", "run", folder / "recipe.yaml", *words, device, f"--workers={workers}")
        for name in ("model.onnx", "metrics.jsonl"):
            if (folder / str(index) / name).read_bytes() != (folder / "0" / name).read_bytes():
                raise RuntimeError(f"{name} of run {index + 1}, on {workers} worker(s), differs")
    return f"on {counts} workers"


def test_against_cpu(device: str, folder: Path) -> str:
    words = ["eval", folder / "0/model.onnx", "--data", HERE / "small", "--json"]
    words += [f"train.teacher={folder / '0/stages/1-train.onnx'}"]
    ours, cpus = (json.loads(run("bitflock", *words, on)) for on in (device, "--device=cpu"))
    figures = f"{ours}; on the CPU {cpus}"
    if abs(ours["sqnr"] - cpus["sqnr"]) > 0.1 or ours["top1"] != cpus["top1"] or ours["sqnr"] < 20:
        raise RuntimeError(figures)
    return figures


def peer_speed(device: str, timing: Timing, quantized: bool, tuned: bool) -> float:
    images = torch.randn(timing.batch, 3, 224, 224)
    model = resnet50(10)
    if quantized:
        model = prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (images[:2],))
    layout = torch.channels_last if tuned else torch.contiguous_format
    model, images = (item.to(device, memory_format=layout) for item in (model, images))
    labels = torch.randint(10, (timing.batch,), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=tuned or None)
    torch.backends.cudnn.benchmark = tuned

    def seconds_for(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            # torch.ao's observers take only float32.
            with torch.autocast(device, torch.bfloat16, enabled=tuned and not quantized):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        loss.item()
        return time.perf_counter() - began

    seconds_for(timing.warm_steps)
    return timing.batch * timing.steps / seconds_for(timing.steps)


def our_speed(device: str, timing: Timing, folder: Path, *settings: str) -> float:
    """From a short and a long run, since the first steps of each also start cuDNN."""
    torch.cuda.empty_cache()

    def seconds_for(steps: int) -> float:
        words = ["qat", folder / "resnet50.onnx", "--data", HERE / "photos", f"--device={device}"]
        words += ["--out", folder / "timed", "--force", f"train.steps={steps}", "eval.images=0"]
        words += [f"train.batch={timing.batch}", "quant.images=8", "quant.rounding=nearest"]
        run("bitflock", *words, "quant.equalize=false", "quant.correct_bias=false", *settings)
        summary = json.loads((folder / "timed/summary.json").read_text())
        return steps * timing.batch / float(summary["images_per_second"])

    more = 3 * timing.steps
    return (
        timing.batch
        * more
        / (seconds_for(timing.warm_steps + more) - seconds_for(timing.warm_steps))
    )


def benchmark(device: str, folder: Path) -> str:
    (folder / "resnet50.onnx").write_bytes(
        lzma.decompress((HERE / "resnet50.onnx.xz").read_bytes())
    )
    timing = timing_on(device)
    peer, ours = partial(peer_speed, device, timing), partial(our_speed, device, timing, folder)
    contenders: dict[str, Callable[[], float]] = {
        "PyTorch float": partial(peer, False, False),
        "PyTorch float, tuned": partial(peer, False, True),
        "torch.ao QAT": partial(peer, True, False),
        "torch.ao QAT, tuned": partial(peer, True, True),
        "bitflock QAT": partial(ours, "train.distill=0"),
        "bitflock QAT with its teacher": ours,
    }
    began = time.monotonic()
    rounds: list[list[float]] = []
    while len(rounds) < timing.rounds and time.monotonic() - began < 140:  # the check has 8 minutes
        rounds.append([measure() for measure in contenders.values()])
    speeds = dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    ratio = speeds["bitflock QAT"] / max(speeds["torch.ao QAT"], speeds["torch.ao QAT, tuned"])
    lines = [f"{ratio:.2f} times torch.ao on ResNet-50 at batch {timing.batch}"]
    lines += [f"medians of {len(rounds)} round(s), in images a second:"]
    table = "\n    ".join(lines + [f"{name}: {speed:.1f}" for name, speed in speeds.items()])
    if device == "cuda" and ratio < 2:
        raise RuntimeError(table)
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    warnings.simplefilter("ignore")  # torch.ao announces its deprecation at every call
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    flag, failed = f"--device={device}", False
    workers = max(2, torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as folder:
        checks: dict[str, Callable[[], str]] = {
            "install": lambda: "\n" + run("bitflock", "doctor", flag, f"--workers={workers}"),
            "kernels": test_kernels,
            "same bytes": partial(test_same_bytes, flag, Path(folder)),
            "agreement": partial(test_against_cpu, flag, Path(folder)),
            "speed": partial(benchmark, device, Path(folder)),
        }
        for name, check in checks.items():
            began = time.monotonic()
            try:
                verdict, details = "ok", check()
            except RuntimeError as error:
                verdict, details, failed = "FAILED", str(error), True
            print(f"{verdict} {name} ({time.monotonic() - began:.0f} s): {details}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
