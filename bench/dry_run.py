"""What --dry-run foresees, beside what the run then takes. The argument is the test data."""

import json
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from running import PROGRAM

RESNET = "cifar10/resnet20_cifar10.onnx"
CASES = [
    ("calibrate", RESNET, "cifar10", []),
    ("qat", RESNET, "cifar10", ["train.steps=300"]),
    ("codebook", RESNET, "cifar10", ["train.steps=150", "eval.images=2000"]),
    ("train", "models/darknet/yolo-fastest-1.1.cfg", "bccd", ["train.epochs=3"]),
]


def main(shared: Path, folder: Path) -> None:
    for archive in [*shared.glob("cifar10/*.tar"), shared / "detection/bccd.tar"]:
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
    for name, model, data, settings in CASES:
        command = [PROGRAM, name, shared / model, "--data", folder / data, *settings]
        words = [*map(str, command), "--out", str(folder / name)]
        began = time.monotonic()
        dry = subprocess.run([*words, "--dry-run", "--json"], capture_output=True, check=True)
        rehearsal, estimate = time.monotonic() - began, json.loads(dry.stdout)
        timed = ["/usr/bin/time", "--format=%e %M", *words]
        seconds, peak = subprocess.run(timed, capture_output=True, check=True).stderr.split()[-2:]
        print(
            f"{name}: after {rehearsal:.0f} s, {estimate['seconds']:.0f} s and "
            f"{estimate['memory_bytes'] >> 20} MiB foreseen; {float(seconds):.0f} s and "
            f"{int(peak) >> 10} MiB taken",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
