"""Runs bitflock as a user does, and reads what that took."""

import json
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from running import PROGRAM, Running, wait_until

# The loops that multiply: ours, then MKL's and oneDNN's, whose generated code has no names.
PRODUCTS = re.compile(
    r"multiply_(vectors|rows|with|matrices)|multiply<|sum_taps|correlate|convolve_|N_AVX.*(transform_|add_\w+_gradient)|gemm|\[JIT\]"
)
WARM_STEPS = 2


@dataclass(frozen=True)
class Cost:
    images_per_second: float
    mebibytes: float
    seconds: float = 0


def training(
    command: str, model: Path, data: Path, batch: int, steps: int, *settings: str
) -> list[str]:
    """The words of a run that does little besides training."""
    words = [command, str(model), "--data", str(data), "--out", str(model.parent / "run")]
    words += ["--force", f"train.batch={batch}", f"train.steps={steps}", "train.lr=1e-4"]
    if command == "qat":
        words += ["quant.images=8", "quant.calibrator=max", "quant.guard=false"]
    return [*words, "eval.images=0", *settings]


def output_and_mebibytes(words: Sequence[str]) -> tuple[str, float]:
    # GNU time, since a child of this process would start with PyTorch's memory as its peak.
    command = ["/usr/bin/time", "--format=%M", str(PROGRAM), *words]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    return result.stdout, int(result.stderr.split()[-1]) / 1024


def measure(words: Sequence[str]) -> Cost:
    began = time.perf_counter()
    _, mebibytes = output_and_mebibytes(words)
    seconds = time.perf_counter() - began
    summary = json.loads((Path(words[words.index("--out") + 1]) / "summary.json").read_text())
    return Cost(summary["images_per_second"], mebibytes, seconds)


def measure_warm(words: Sequence[str]) -> Cost:
    """By the clock, without the first steps, in which the heap grows."""
    cost = measure(words)
    events = Path(words[words.index("--out") + 1]) / "tensorboard"
    ends = EventAccumulator(str(events)).Reload().Scalars("train/loss")[WARM_STEPS - 1 :]
    batch = [int(word.split("=")[1]) for word in words if word.startswith("train.batch=")][-1]
    seconds = ends[-1].wall_time - ends[0].wall_time
    return replace(cost, images_per_second=batch * (len(ends) - 1) / seconds)


def wait_for_first_step(run: Running, words: Sequence[str]) -> None:
    log = Path(words[words.index("--out") + 1]) / "metrics.jsonl"
    wait_until(lambda: run.command.poll() is not None or (log.exists() and log.read_text()), 600)
    if run.command.poll() is not None:
        raise RuntimeError(run.messages())


def share_in_products(words: Sequence[str]) -> float | None:
    """Of the CPU time of a long run's steps, by sampling. Nothing where perf may not run."""
    shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
    with Running(*words, environment={"LD_PRELOAD": ""}) as run:
        wait_for_first_step(run, words)
        samples = str(run.file("samples"))
        record = ["perf", "record", "-e", "cpu-clock", "-o", samples, "-p", str(run.workers()[0])]
        if subprocess.run([*record, "sleep", "4"], capture_output=True).returncode != 0:
            return None
        report = ["perf", "report", "-i", samples, "--stdio", "-q", "-n", "--sort", "dso,symbol"]
        lines = subprocess.run(report, capture_output=True, text=True, check=True).stdout
    rows = [(int(line.split()[1]), line) for line in lines.splitlines() if line.strip()]
    return sum(n for n, line in rows if PRODUCTS.search(line)) / sum(n for n, _ in rows)


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    digits = 0 if min(values) >= 100 else 1
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, statistics.median, max))
    return f"{middle} ({low}-{high})"


def check(what: str, value: float, least: float = 0, most: float = float("inf")) -> bool:
    met = least <= value <= most
    bound = f"at least {least:g}" if least else f"at most {most:g}"
    print(f"{'ok    ' if met else 'MISSED'} {what}: {value:.2f} ({bound})", flush=True)
    return met
