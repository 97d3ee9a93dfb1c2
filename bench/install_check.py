"""Installs the wheel and a git URL into clean environments, and runs qat on two workers in each.

Each downloads PyTorch, and the git URL compiles the last commit; CMAKE_BUILD_PARALLEL_LEVEL limits
its jobs. The environments lie outside the checkout, and are removed again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures/format-1"
FROM_PYTHON = """
import bitflock
settings = {"train.steps": 10, "data.normalize": "unit"}
run = bitflock.qat("model.onnx", "data", out="by-python", settings=settings)
print(bitflock.verify(run))
"""


def requirement_for(source: str) -> str:
    if source == "git":
        return f"git+{ROOT.as_uri()}"
    wheels = sorted(ROOT.glob("dist/bitflock-*.whl"), key=os.path.getmtime)
    return str(wheels[-1]) if wheels else sys.exit("there is no wheel; run `make wheel`")


def check(source: str, folder: Path) -> None:
    requirement = requirement_for(source)
    venv.create(folder / "venv", with_pip=True)
    environment = os.environ | {"PATH": f"{folder / 'venv/bin'}:{os.environ['PATH']}"}
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        environment.pop(name, None)

    def run(*words: str) -> float:
        began = time.monotonic()
        subprocess.run(words, cwd=folder, env=environment, check=True)
        return time.monotonic() - began

    installing = run("pip", "install", "--quiet", requirement)
    shutil.copy(FIXTURES / "float.onnx", folder / "model.onnx")
    shutil.copytree(FIXTURES / "data", folder / "data")
    command = (
        "bitflock",
        "qat",
        "model.onnx",
        "--data",
        "data",
        "train.steps=10",
        "data.normalize=unit",
    )
    running = run(*command, "--out", "by-command", "--workers", "2")
    summary = json.loads((folder / "by-command/summary.json").read_text())
    if (summary["status"], summary["steps"]) != ("done", 10):
        sys.exit(f"{source}: the run is unfinished: {summary}")
    binaries = sorted(folder.glob("venv/lib/*/site-packages/bitflock/bin/*bitflock*"))
    loaded = subprocess.check_output(["ldd", *binaries], env=environment, text=True)
    if str(ROOT) in loaded or "not found" in loaded:
        sys.exit(f"{source}: the installed files need more than their environment:\n{loaded}")
    names = " and ".join(file.name for file in binaries)
    print(f"{source}: installed {names} in {installing:.0f} s", flush=True)
    print(f"{source}: qat on 2 workers took {running:.1f} s", flush=True)

    run("python", "-c", FROM_PYTHON)
    models = {(folder / out / "model.onnx").read_bytes() for out in ("by-command", "by-python")}
    if len(models) != 1:
        sys.exit(f"{source}: one worker, started from Python, gave other bytes")
    print(f"{source}: one worker, started from Python, gave the same bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["wheel", "git"])
    only = parser.parse_args().only
    for source in [only] if only else ["wheel", "git"]:
        with tempfile.TemporaryDirectory(prefix="bitflock-install-") as folder:
            check(source, Path(folder))


if __name__ == "__main__":
    main()
