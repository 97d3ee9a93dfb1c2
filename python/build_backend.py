"""scikit-build-core, compiling against the PyTorch of the environment that is installed into."""

import os
import subprocess
import sys
from typing import Any

from scikit_build_core import build as backend
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

FIND_TORCH = """
from importlib.util import find_spec
print(*getattr(find_spec("torch"), "submodule_search_locations", [])[:1], end="")
"""


def present_torch() -> str:
    """Its folder, or nothing."""
    # pip builds with the environment's own Python, and hides its packages by these variables.
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    found = (
        subprocess.check_output([sys.executable, "-c", FIND_TORCH], env=variables, text=True)
        for variables in (os.environ, unhidden)
    )
    return os.environ.get("TORCH_ROOT") or next(filter(None, found), "")


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return backend.get_requires_for_build_wheel(config_settings) + ["torch"] * (not present_torch())


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    os.environ["TORCH_ROOT"] = present_torch()
    return backend.build_wheel(wheel_directory, config_settings, metadata_directory)
