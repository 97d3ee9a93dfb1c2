"""Runs clang-tidy on every C++ source, skipping those whose content has passed before."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = Path(sys.executable).with_name("clang-tidy")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "bitflock-tidy"
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
# Parsing these takes most of a file's time, so they are parsed once, as a module.
HEAVY = ["ATen/core/Tensor.h", "ATen/TensorOperators.h", "nlohmann/json.hpp", "fmt/ranges.h"]
HEAVY += ["condition_variable", "filesystem", "future", "map", "ranges", "set", "span", "thread"]
HEAVY_IN_TESTS = [*HEAVY, "ATen/ATen.h", "gmock/gmock.h", "gtest/gtest.h"]


def module_flags(name: str, headers: list[str]) -> list[str]:
    folder = ROOT / "build/tidy" / name
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in {
        "all.h": "".join(f"#include <{header}>\n" for header in headers),
        "module.modulemap": f'module {name} [system] {{ header "all.h" export * }}\n',
    }.items():
        if not (folder / file).exists() or (folder / file).read_text() != text:
            (folder / file).write_text(text)
    return [
        "-fmodules",
        "-fno-implicit-module-maps",
        f"-fmodule-map-file={folder}/module.modulemap",
        f"-fmodules-cache-path={folder}/cache",
        f"-include{folder}/all.h",
    ]


def clang_flags(command: str) -> list[str]:
    """The flags that decide what the source means. GCC's precompiled header is of no use here."""
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-D", "-I", "-std="))]
    return flags + [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]


def with_own_headers(source: Path) -> list[Path]:
    files = [source]
    for file in files:
        headers = [ROOT / name for name in INCLUDE.findall(file.read_text())]
        files += [header for header in dict.fromkeys(headers) if header not in files]
    return files


def check(source: Path, flags: list[str]) -> bool:
    rules = [ROOT / ".clang-tidy", *ROOT.glob("*/.clang-tidy"), *ROOT.glob("*/*/.clang-tidy")]
    digest = hashlib.sha256(f"{version('clang-tidy')} {source.relative_to(ROOT)}".encode())
    for file in [
        *sorted(rules),
        ROOT / "tools/requirements-torch.txt",
        *with_own_headers(source),
    ]:
        digest.update(file.read_bytes())
    passed = CACHE / digest.hexdigest()
    if passed.exists():
        return True
    # GCC 12's own stable_sort calls a deprecated function. The compiler checks our calls.
    command = [str(TIDY), "--quiet", str(source), "--", "-Wno-deprecated-declarations"]
    command += ["-Wreserved-identifier", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        passed.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    CACHE.mkdir(parents=True, exist_ok=True)
    entries = json.loads((ROOT / "build/compile_commands.json").read_text())
    flags = {Path(entry["file"]).resolve(): clang_flags(entry["command"]) for entry in entries}
    sources = [Path(name).resolve() for name in sys.argv[1:]] or [
        source
        for folder in ("bitflock", "cpp", "tests")
        for source in sorted((ROOT / folder).rglob("*.cpp"))
        if source in flags  # the CUDA module is not, without a toolkit
    ]
    modules = {
        "bitflock": module_flags("heavy", HEAVY),
        "tests": module_flags("tests", HEAVY_IN_TESTS),
    }
    for source in sources:
        if any("torch-include" in flag for flag in flags[source]):
            flags[source] += modules[source.relative_to(ROOT).parts[0]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda source: check(source, flags[source]), sources))
    print(f"clang-tidy: {results.count(False)} of {len(results)} files have findings")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
