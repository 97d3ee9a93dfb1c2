"""The licences of what the wheel carries, taken from the packages that it came from."""

import json
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import toolchain

# These have no file of their own in the wheel: they are headers, or are linked statically.
COMPILED_IN = {
    "cli11",
    "cuda-cccl_linux-64",
    "flatbuffers",
    "nlohmann_json",
    "yaml-cpp-static",
}


def stem_of(library: str) -> str:
    """Without its version, or the hash that auditwheel gives it."""
    return Path(library).name.partition(".so")[0].rsplit("-", 1)[0]


def conda_packages(carried: list[str]) -> list[dict[str, Any]]:
    records = [json.loads(file.read_text()) for file in toolchain.PREFIX.glob("conda-meta/*.json")]
    owners = {
        Path(file).name.partition(".so")[0]: record["name"]
        for record in records
        for file in record["files"]
        if file.startswith("lib/lib") and ".so." in file
    }
    wanted = COMPILED_IN | {owners[stem_of(library)] for library in carried}
    by_name = {record["name"]: record for record in records}
    return [by_name[name] for name in sorted(wanted)]


def write(folder: Path, carried: list[str], torch_packages: Path) -> None:
    """A folder of texts for each package, and an index."""
    sources = {
        f"{package['name']} {package['version']}": (
            package["license"],
            Path(package["extracted_package_dir"], "info/licenses"),
        )
        for package in conda_packages(carried)
    }
    sources["gcc (parts of libstdc++ and libgcc)"] = (
        "GPL-3.0-only WITH GCC-exception-3.1",
        toolchain.PREFIX / "share/licenses/gcc",
    )
    for name, terms, packages in (
        ("onnx", "Apache-2.0", Path(sysconfig.get_path("platlib"))),  # its schema
        ("torch", "BSD-3-Clause", torch_packages),  # its headers
    ):
        (found,) = packages.glob(f"{name}-*.dist-info")
        sources[found.stem.replace("-", " ")] = terms, found / "licenses"
    index = "The wheel carries all or parts of these. Each has its terms in a folder here.\n\n"
    for title, (terms, texts) in sources.items():
        unused = shutil.ignore_patterns("third_party", "torch")
        shutil.copytree(texts, folder / title.split()[0], ignore=unused)
        index += f"{title}: {terms}\n"
    (folder / "INDEX.txt").write_text(index)
