"""Finds the compiled program, and checks that it can start."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from bitflock._error import FAILED, Error

PACKAGE = Path(__file__).resolve().parent
IN_WHEEL = PACKAGE / "bin/bitflock"
IN_CHECKOUT = PACKAGE.parent.parent / "build/bitflock"

DEBIAN_PACKAGES = {
    "libfmt": "libfmt9",
    "libhwy": "libhwy1",
    "libjpeg": "libjpeg62-turbo",
    "libmpi": "openmpi-bin",
    "libonnx_proto": "libonnx1",
    "libpng16": "libpng16-16",
    "libprotobuf": "libprotobuf32",
    "libpugixml": "libpugixml1v5",
    "libstdc++": "libstdc++6",
    "libtiff": "libtiff6",
    "libutf8proc": "libutf8proc2",
    "libwebp": "libwebp7",
    "libxxhash": "libxxhash0",
    "libyaml-cpp": "libyaml-cpp0.7",
    "libz": "zlib1g",
    "libzip": "libzip4",
}


def find_program() -> tuple[Path, dict[str, str]]:
    """The program, and the environment to start it in."""
    environment = {"BITFLOCK_PYTHON": sys.executable, **os.environ}
    if not IN_WHEEL.exists():
        if not IN_CHECKOUT.exists():
            raise Error(f"the program '{IN_WHEEL}' is missing; install bitflock again", FAILED)
        return IN_CHECKOUT, environment
    release = IN_WHEEL.with_name("torch-version").read_text()
    torch = find_torch(release)
    # The program itself looks beside this package.
    if torch != (PACKAGE.parent / "torch").resolve():
        folders = [str(torch / "lib"), str(torch.parent / "nvidia/nccl/lib")]
        folders += filter(None, [environment.get("LD_LIBRARY_PATH")])
        environment["LD_LIBRARY_PATH"] = ":".join(folders)
    if missing := missing_libraries(environment):
        raise Error(f"cannot find {', '.join(missing)}; {remedy_for(missing, release)}", FAILED)
    return IN_WHEEL, environment


def find_torch(release: str) -> Path:
    """Its folder. Importing it would take seconds."""
    spec = find_spec("torch")
    folder = Path(spec.origin).resolve().parent if spec and spec.origin else None
    found = None
    if folder and (folder / "version.py").exists():
        found = re.search(r"^__version__ = '([^'+]+)", (folder / "version.py").read_text(), re.M)
    if folder and found and found[1] == release:
        return folder
    state = f"{found[1]} is installed" if found else "it is not installed"
    raise Error(
        f"bitflock needs torch {release}, but {state}; pip install torch=={release}", FAILED
    )


def missing_libraries(environment: dict[str, str]) -> list[str]:
    # With this the loader lists them all, where a real start would stop at the first.
    tracing = environment | {"LD_TRACE_LOADED_OBJECTS": "1"}
    try:
        listed = subprocess.run([IN_WHEEL], env=tracing, capture_output=True, check=False).stdout
    except OSError as error:
        raise Error(f"cannot run '{IN_WHEEL}': {error.strerror}", FAILED) from error
    return sorted(set(re.findall(r"(\S+) => not found", os.fsdecode(listed))))


def remedy_for(libraries: list[str], torch_release: str) -> str:
    stems = [library.partition(".so")[0] for library in libraries]
    if packages := [DEBIAN_PACKAGES[stem] for stem in stems if stem in DEBIAN_PACKAGES]:
        return f"on Debian 12: apt install {' '.join(packages)}"
    if any(stem.startswith(("libtorch", "libc10", "libcu", "libnv")) for stem in stems):
        return f"pip install --force-reinstall torch=={torch_release}"
    return "install the system's packages that hold them"
