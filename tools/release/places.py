"""Where a release is made, and for which releases of PyTorch."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "dist"
WORK = ROOT / "build/release"
TOOLS = Path(sys.executable).parent
PLATFORM = "manylinux_2_28_x86_64"


def torch_releases() -> list[str]:
    """Those of the package's extra `torch`, oldest first."""
    (bounds,) = re.findall(r"torch>=2\.(\d+),<2\.(\d+)", (ROOT / "pyproject.toml").read_text())
    return [f"2.{minor}" for minor in range(*map(int, bounds))]


def run(*words: object, **options: Any) -> None:
    subprocess.run(list(map(str, words)), check=True, **options)


def output_of(*words: object, **options: Any) -> str:
    return str(subprocess.check_output(list(map(str, words)), text=True, **options))
