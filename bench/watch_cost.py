"""Checks that watching the workers takes little CPU time, by the kernel's count for each thread."""

import sys
import tempfile
import time
from pathlib import Path

from chaos import write_inputs
from running import Running, wait_until

SECONDS = 20
MOST_SHARE = 0.02


def watching_seconds(run: Running) -> float:
    """Of the workers' watching threads, and of all that the command and mpirun do."""
    workers = run.workers().values()
    nanoseconds = 0
    for process in run.processes():
        for thread in Path(f"/proc/{process}/task").iterdir():
            name = (thread / "comm").read_text().strip()
            if process not in workers or name in ("watch", "heartbeat"):
                nanoseconds += int((thread / "schedstat").read_text().split()[0])
    return nanoseconds / 1e9


def share_of_a_core(recipe: Path, workers: int) -> float:
    settings = ["train.steps=1000000", "checkpoint.steps=1000000", "fleet.timeout=60"]
    out = recipe.parent / f"run-{workers}"
    with Running("run", recipe, "--out", out, f"--workers={workers}", *settings) as run:
        wait_until(lambda: "stage 1" in run.messages())
        before = watching_seconds(run)
        time.sleep(SECONDS)
        return (watching_seconds(run) - before) / SECONDS


def main() -> int:
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        recipe = write_inputs(Path(folder))
        for workers in (1, 2, 4, 8):
            shares.append(share_of_a_core(recipe, workers))
            print(f"watching {workers} worker(s): {shares[-1]:.2%} of one core", flush=True)
    return 0 if max(shares) < MOST_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
