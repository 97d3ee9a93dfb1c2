"""Compiles the program once for each release of PyTorch, since each has its own C++ ABI."""

import os
import sysconfig
from pathlib import Path

import toolchain
from places import ROOT, TOOLS, WORK, run


def build(release: str) -> Path:
    """Returns the build folder."""
    folder = WORK / f"torch-{release}"
    options = [
        f"-DTORCH_ROOT={toolchain.packages_with_torch(release)}/torch",
        f"-DONNX_ROOT={sysconfig.get_path('platlib')}/onnx",
        "-DBITFLOCK_TESTS=OFF",
        *toolchain.cmake_options(),
    ]
    run(TOOLS / "cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "--log-level=WARNING", *options)
    jobs = os.environ.get("JOBS", os.cpu_count())
    run(TOOLS / "cmake", "--build", folder, "--parallel", jobs)
    return folder
