"""The time and memory that it takes to refuse each oversized input."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from oversized import CASES, CLASSIFIER, Command
from running import PROGRAM

MOST_SECONDS = 2
MOST_MEGABYTES = 200


@dataclass
class Cost:
    status: int
    messages: str
    seconds: float
    megabytes: float  # the peak of the command's largest process


def cost_of(command: Command) -> Cost:
    # A child of Python would start with Python's own peak, so a small program takes the measure.
    with tempfile.NamedTemporaryFile("r") as figures:
        words = ["/usr/bin/time", "-q", "-f", "%e %M", "-o", figures.name, PROGRAM, *command]
        result = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=120)
        seconds, kibibytes = map(float, figures.read().split())
    return Cost(result.returncode, result.stderr, seconds, kibibytes * 1024 / 1e6)


def main() -> int:
    idle = min((cost_of(["inspect", CLASSIFIER]) for _ in range(3)), key=lambda cost: cost.seconds)
    print(f"idle, inspecting a model of 2 kB: {idle.seconds:.2f} s, {idle.megabytes:.0f} MB")
    print("| Oversized | Seconds | Peak MB | Above idle | |\n|---|---|---|---|---|")
    missed = 0
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            cost = cost_of(case.make(Path(folder)))
        above = cost.megabytes - idle.megabytes
        verdict = "" if cost.seconds <= MOST_SECONDS and above <= MOST_MEGABYTES else "MISSED"
        if cost.status != 2 or case.message not in cost.messages:
            verdict = f"NOT REFUSED: status {cost.status}, {cost.messages[-200:]!r}"
        missed += bool(verdict)
        print(
            f"| {name} | {cost.seconds:.2f} | {cost.megabytes:.0f} | {round(above)} | {verdict} |"
        )
    print(f"{len(CASES) - missed} of {len(CASES)} within {MOST_SECONDS} s and {MOST_MEGABYTES} MB")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
