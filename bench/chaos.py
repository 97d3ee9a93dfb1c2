"""Disturbs runs at random moments, resumes them on other worker counts, and compares the result.

The seed fixes the faults and their delays. What a delay hits depends on the machine's timing.
"""

import argparse
import contextlib
import ctypes
import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from running import Running, file_fault, send

TIMEOUT = 3
RECIPE = f"""
stages: [train, calibrate, qat, eval]
inputs: {{model: "zoo:resnet20", data: data}}
train: {{steps: 12, batch: 16, slice: 3, keep: best}}
checkpoint.steps: 2
fleet.timeout: {TIMEOUT}
"""
RESULTS = ("model.onnx", "metrics.jsonl", "stages/1-train.onnx")
# Each fault, and the exit statuses that it may give. It may also come too late to matter.
STATUSES = {
    "SIGKILL to a worker": {1},
    "SIGSTOP to a worker": {1},
    "an exception": {1},
    "a full disk": {1},
    "SIGTERM": {143, -signal.SIGTERM},  # the second, while the program is still being loaded
    "SIGKILL to the command": {-signal.SIGKILL},
}
MOST_SECONDS = {"SIGKILL to a worker": 5, "SIGSTOP to a worker": TIMEOUT + 5}
MOST_FAULTS_IN_A_RUN = 6


def write_inputs(folder: Path) -> Path:
    """Returns the recipe."""
    pixels = np.random.default_rng(0)
    for split, count in (("train", 100), ("val", 30)):
        for index in range(count):
            path = folder / "data" / split / str(index % 3) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.integers(0, 256, (16, 16, 3), np.uint8)).save(path)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder / "recipe.yaml"


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[bool]:
    """Mounts one that only this process and its children see. Yields whether that was allowed."""
    folder.mkdir()
    new_mount_namespace = 0x20000
    commands = (["--make-rprivate", "/"], ["-t", "tmpfs", "-o", "size=64m", "none", str(folder)])
    mounted = ctypes.CDLL(None).unshare(new_mount_namespace) == 0 and all(
        subprocess.run(["mount", *words], check=False).returncode == 0 for words in commands
    )
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


class Chaos:
    def __init__(self, recipe: Path, disk: Path, disk_can_fill: bool, seed: int) -> None:
        self.recipe, self.disk, self.disk_can_fill = recipe, disk, disk_can_fill
        self.out = disk / "run"
        self.random = random.Random(seed)
        self.workers = 1
        self.faults: Counter[tuple[str, str]] = Counter()
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.runs = 0
        began = time.monotonic()
        self.expected = self.finish_run()
        self.run_seconds = time.monotonic() - began

    def start(self) -> Running:
        resumable = any(self.out.glob("checkpoint/*.ckpt"))
        words = ["resume", self.out] if resumable else ["run", self.recipe, "--out", self.out]
        return Running(*words, f"--workers={self.workers}")

    def change_workers(self) -> None:
        self.workers = self.random.choice([n for n in (1, 2, 3, 4) if n != self.workers])

    def finish_run(self) -> list[bytes]:
        with self.start() as run:
            if run.finish() != 0:
                raise RuntimeError(f"an undisturbed command failed:\n{run.messages()}")
        results = [(self.out / name).read_bytes() for name in RESULTS]
        shutil.rmtree(self.out)
        return results

    def is_writing(self) -> bool:
        return any(self.out.glob("checkpoint/*.partial"))

    def wait_for_moment(self, run: Running, needs: int | None) -> str:
        """Returns what the run is doing by then. Worker `needs` exists, unless the run is over."""
        aim = self.random.choice(["start-up", "any", "any", "checkpoint"])
        time.sleep(self.random.uniform(0, 0.8 if aim == "start-up" else 0.7 * self.run_seconds))
        while run.command.poll() is None and needs is not None and needs not in run.workers():
            time.sleep(0.005)
        while run.command.poll() is None and aim == "checkpoint" and not self.is_writing():
            time.sleep(0.0005)
        if "stage " not in run.messages():
            return "start-up"
        return "writing a checkpoint" if self.is_writing() else "at work"

    def fill_disk(self, run: Running) -> None:
        if not self.disk_can_fill:
            run.set_fault(file_fault(f"{self.out}/*.partial", "fail", errno.ENOSPC))
            return
        with (self.disk / "ballast").open("wb", buffering=0) as ballast:
            # The run frees space as it goes.
            while run.command.poll() is None:
                with contextlib.suppress(OSError):
                    os.write(ballast.fileno(), bytes(1 << 24))
                time.sleep(0.001)

    def inject(self, run: Running, fault: str, worker: int, process: int) -> None:
        if fault == "an exception":
            run.set_fault(file_fault("*.png", "fail", errno.EIO, worker))
        elif fault == "a full disk":
            self.fill_disk(run)
        else:
            send(process, signal.Signals[fault.split()[0]])

    def disturb_once(self, fault: str) -> int:
        """Returns the exit status."""
        worker = self.random.randrange(self.workers)
        hits_worker = fault.endswith("a worker")
        with self.start() as run:
            moment = self.wait_for_moment(run, worker if hits_worker else None)
            process = run.workers().get(worker) if hits_worker else run.command.pid
            if process is None or run.command.poll() is not None:
                return run.finish()
            began = time.monotonic()
            self.inject(run, fault, worker, process)
            status, messages = run.finish(60), run.messages()
        (self.disk / "ballast").unlink(missing_ok=True)
        if status == 0:
            return 0
        self.seconds[fault].append(time.monotonic() - began)
        self.faults[fault, moment] += 1
        unnamed = hits_worker and f"error: worker {worker} on " not in messages
        if status not in STATUSES[fault] or unnamed or messages.count("error:") != (status == 1):
            raise RuntimeError(
                f"{fault} ({worker} of {self.workers}, {moment}): status {status}\n{messages}"
            )
        return status

    def disturb_a_run(self, faults: int) -> None:
        for _ in range(min(faults, self.random.randint(1, MOST_FAULTS_IN_A_RUN))):
            self.change_workers()
            if self.disturb_once(list(STATUSES)[self.faults.total() % len(STATUSES)]) == 0:
                break
        self.change_workers()
        if self.finish_run() != self.expected:
            raise RuntimeError("a disturbed run gave other bytes")
        self.runs += 1

    def report(self) -> None:
        moments = ("start-up", "at work", "writing a checkpoint")
        print(f"{'fault':24}" + "".join(f"{m:>22}" for m in (*moments, "longest end, s")))
        for fault, seconds in self.seconds.items():
            counts = "".join(f"{self.faults[fault, moment]:22}" for moment in moments)
            print(f"{fault:24}{counts}{max(seconds):22.2f}")
        print(f"{self.faults.total()} faults in {self.runs} runs, all with the undisturbed bytes")
        print("the full disk was", "real" if self.disk_can_fill else "simulated")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=204)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--untimed", action="store_true", help="for a machine that is not quiet")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, small_disk(Path(name) / "disk") as mounted:
        chaos = Chaos(write_inputs(Path(name)), Path(name) / "disk", mounted, options.seed)
        while chaos.faults.total() < options.faults:
            chaos.disturb_a_run(options.faults - chaos.faults.total())
            print(f"{chaos.faults.total()} faults", file=sys.stderr, flush=True)
    chaos.report()
    late = [
        fault for fault, most in MOST_SECONDS.items() if max(chaos.seconds[fault] or [0]) > most
    ]
    return 1 if late and not options.untimed else 0


if __name__ == "__main__":
    sys.exit(main())
