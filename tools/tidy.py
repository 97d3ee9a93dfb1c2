"""Runs clang-tidy on every C++ source, skipping those whose content has passed before.

Sources that the build compiles as one are checked as one text, which takes a fifth of the time.
"""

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


def sources_of(unit: Path) -> list[Path]:
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in INCLUDE.findall(unit.read_text())]


def with_own_headers(sources: list[Path]) -> list[Path]:
    files = list(sources)
    for file in files:
        headers = [ROOT / name for name in INCLUDE.findall(file.read_text())]
        files += [header for header in dict.fromkeys(headers) if header not in files]
    return files


def join(sources: list[Path], joined: Path) -> list[str]:
    """Returns where each line is from. Some checks would pass over sources that were included."""
    lines: list[str] = []
    places: list[str] = []
    for source in sources:
        included = {line for line in lines if line.startswith("#include")}
        for number, line in enumerate(source.read_text().split("\n"), 1):
            lines.append("" if line in included else line)
            places.append(f"{source}:{number}")
    joined.write_text("\n".join(lines))
    return places


def check(sources: list[Path], flags: list[str]) -> bool:
    rules = [ROOT / ".clang-tidy", *ROOT.glob("*/.clang-tidy"), *ROOT.glob("*/*/.clang-tidy")]
    digest = hashlib.sha256(f"{version('clang-tidy')} {sources[0].relative_to(ROOT)}".encode())
    for file in [
        *sorted(rules),
        ROOT / "tools/requirements-torch.txt",
        *with_own_headers(sources),
    ]:
        digest.update(file.read_bytes())
    passed = CACHE / digest.hexdigest()
    if passed.exists():
        return True
    source = sources[0]
    places = []
    if len(sources) > 1:
        source = ROOT / "build/tidy" / "_".join(source.relative_to(ROOT).parts)
        places = join(sources, source)
    # GCC 12's own stable_sort calls a deprecated function. The compiler checks our calls.
    command = [str(TIDY), "--quiet", str(source), "--", "-Wno-deprecated-declarations"]
    command += ["-Wreserved-identifier", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        passed.touch()
    else:
        report = result.stdout or result.stderr
        if places:
            line = re.escape(str(source)) + r":(\d+)"
            report = re.sub(line, lambda found: places[int(found[1]) - 1], report)
        print(report, flush=True)
    return result.returncode == 0


def main() -> int:
    CACHE.mkdir(parents=True, exist_ok=True)
    entries = json.loads((ROOT / "build/compile_commands.json").read_text())
    wanted = {Path(name).resolve() for name in sys.argv[1:]}
    modules = {
        "bitflock": module_flags("heavy", HEAVY),
        "tests": module_flags("tests", HEAVY_IN_TESTS),
    }
    units = {}
    for entry in entries:
        sources = sources_of(Path(entry["file"]).resolve())
        folder = sources[0].relative_to(ROOT).parts[0]
        if folder == "build" or (wanted and wanted.isdisjoint(sources)):
            continue
        flags = clang_flags(entry["command"])
        if any("torch-include" in flag for flag in flags):
            flags += modules[folder]
        units[sources[0]] = (sources, flags)
    largest_first = sorted(units.values(), key=lambda unit: -len(unit[0]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: check(*unit), largest_first))
    print(f"clang-tidy: {results.count(False)} of {len(results)} units have findings")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
