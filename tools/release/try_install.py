"""Uses an installed bitflock as a user would. Run it with the Python of that environment."""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import bitflock

COMMAND = Path(sys.executable).with_name("bitflock")
MOST_DECIBELS = 3  # a runtime may round a few of the three images' codes otherwise
SETTINGS = ["data.normalize=unit", "quant.guard=false"]


def command(*words: object) -> str:
    done = subprocess.run([COMMAND, *map(str, words)], capture_output=True, text=True, timeout=600)
    if done.returncode != 0:
        sys.exit(f"bitflock {words[0]} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout


def verify(run: Path) -> str:
    figures = json.loads(command("verify", run, "--json"))
    reported, found = figures["reported"], figures["metrics"]
    if reported["top1"] != found["top1"] or abs(reported["sqnr"] - found["sqnr"]) > MOST_DECIBELS:
        sys.exit(f"{run.name} reported {reported}, and scores {found}")
    return str(figures["runtime"])


def try_workers(given: list[object], folder: Path) -> None:
    packages = ("numpy", "onnx", "onnxruntime")
    print("  " + ", ".join(f"{name} {metadata.version(name)}" for name in packages))
    for line in command("doctor", "--workers=2").splitlines():
        if line.startswith(("LibTorch", "MPI", "quantization", "exchange")):
            print(f"  {line}")
    for workers in (1, 2):
        steps = ["train.steps=10", "train.slice=2", f"--workers={workers}"]
        command("qat", *given, *steps, "--out", folder / f"on-{workers}")
    if (folder / "on-1/model.onnx").read_bytes() != (folder / "on-2/model.onnx").read_bytes():
        sys.exit("two workers gave other bytes than one")
    print(f"  two workers gave the bytes of one, verified in {verify(folder / 'on-2')}")
    command("calibrate", *given, "quant.weight_bits=4", "--out", folder / "int4")
    print(f"  4-bit weights verified in {verify(folder / 'int4')}")


def try_module(data: Path, folder: Path) -> None:
    from torch import nn, zeros

    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    settings = dict(setting.split("=") for setting in SETTINGS)
    run = bitflock.calibrate(
        nn.Sequential(*layers),
        data,
        example=zeros(1, 3, 16, 16),
        out=folder / "module",
        settings=settings,
    )
    print(f"  a module of torch {metadata.version('torch')} verified in {verify(run.out)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixtures", type=Path, help="tests/fixtures/format-1")
    parser.add_argument("--module", action="store_true", help="also import torch, and export")
    parser.add_argument("--targets", nargs="*", default=[])
    options = parser.parse_args()
    data = options.fixtures / "data"
    given = [options.fixtures / "float.onnx", "--data", data, *SETTINGS]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try_workers(given, folder)
        for target in options.targets:
            command("calibrate", *given, f"quant.target={target}", "--out", folder / target)
            print(f"  verified in {verify(folder / target)}")
        if options.module:
            try_module(data, folder)


if __name__ == "__main__":
    main()
