"""Fuzzes our parsers with libFuzzer, under AddressSanitizer and UndefinedBehaviorSanitizer.

Only a parser's own sources are instrumented. The rest comes from build/, so run `make` first.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fuzz_seeds import SEEDS
from tidy import ROOT, clang_flags

BUILD = ROOT / "build"
OUT = BUILD / "fuzz"
CLANG = "clang++-19"
PACKAGES = ["clang-19", "libclang-rt-19-dev"]
SANITIZERS = "address,undefined,float-cast-overflow"
# For each target in fuzz/, what is instrumented.
SOURCES = {
    "idx": "data/idx",
    "npy": "data/npy data/array_file data/zip_member",
    "bitstream": "codec/container codec/rans codec/latent_coder codec/integer_layer codec/tables",
    "darknet": "zoo/darknet zoo/darknet_cfg zoo/darknet_files base/text",
    "checkpoint": "train/checkpoint graph/onnx_read graph/limits graph/codebooks graph/nibbles "
    "base/facts base/nesting",
    "labels": "data/boxes/box_listing data/boxes/coco data/boxes/json_records data/boxes/labels "
    "data/boxes/outline data/boxes/voc data/boxes/xview data/boxes/yolo data/bounded_yaml "
    "data/maps/class_table base/nesting base/text",
    "weights": "zoo/pickle zoo/tensor_files data/zip_member base/nesting",
    "image": "data/header data/bmp",
}
# No input of this length has a reason to take so long, or so much memory at once.
OPTIONS = ["-max_len=16384", "-timeout=20", "-malloc_limit_mb=200", "-print_final_stats=1"]


def compile_flags() -> list[str]:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    command = next(entry["command"] for entry in entries if "unity_data_cxx" in entry["file"])
    checks = [f"-fsanitize=fuzzer-no-link,{SANITIZERS}", "-fno-sanitize-recover=all"]
    checks += ["-D_GLIBCXX_ASSERTIONS", "-Wno-deprecated-declarations"]
    return [*clang_flags(command), *checks, "-O1", "-gline-tables-only"]


def libraries() -> list[str]:
    """What the program is linked with."""
    commands = subprocess.check_output(["ninja", "-C", BUILD, "-t", "commands", "bitflock"])
    return [
        word if word.startswith("-") else str(BUILD / word)
        for word in shlex.split(commands.decode().splitlines()[-1])
        if re.search(r"^-l|^-Wl,-rpath|\.a$|\.so[.\d]*$", word)
    ]


def build(target: str, jobs: int) -> None:
    sources = {
        name: ["fuzz/harness", f"fuzz/{name}", *(f"bitflock/{own}" for own in owns.split())]
        for name, owns in SOURCES.items()
    }
    linked = libraries()
    archives = " ".join(word for word in linked if word.endswith(".a"))
    lines = [
        "rule compile",
        f"  command = {CLANG} {shlex.join(compile_flags())} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {CLANG} -fsanitize=fuzzer,{SANITIZERS} $in -Wl,--as-needed "
        "-Wl,--allow-multiple-definition "  # ours come before those of their folder in the archive
        f"{shlex.join(linked)} -o $out",
    ]
    for source in sorted({source for own in sources.values() for source in own}):
        lines.append(f"build objects/{source}.o: compile ../../{source}.cpp")
    for name, own in sources.items():
        objects = " ".join(f"objects/{source}.o" for source in own)
        lines.append(f"build {name}: link {objects} | {archives}")
    OUT.mkdir(exist_ok=True)
    (OUT / "build.ninja").write_text("\n".join(lines) + "\n")
    subprocess.run(["ninja", "-C", OUT, f"-j{jobs}", "--quiet", target], check=True)


def cpu_seconds(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run(target: str, seconds: float) -> bool:
    """Goes on from the inputs of earlier runs. Returns whether nothing was found."""
    corpus, log = OUT / "corpus" / target, OUT / f"{target}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    command = [str(OUT / target), str(corpus), f"-artifact_prefix={OUT}/{target}-", *OPTIONS]
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        log.open("w") as messages,
        subprocess.Popen(command, cwd=folder, stderr=messages) as fuzzer,
    ):
        # libFuzzer's own limit counts time on the clock, which says little on a busy machine.
        spent = 0.0
        while fuzzer.poll() is None and (spent := cpu_seconds(fuzzer.pid)) < seconds:
            time.sleep(0.5)
        fuzzer.send_signal(signal.SIGUSR1)  # ends it after the current input
    text = log.read_text(errors="replace")
    if fuzzer.returncode != 0:
        print(
            f"{target}: FAILED after {spent:.0f} s; see {log}", *text.splitlines()[-12:], sep="\n"
        )
        return False
    runs = int(re.findall(r"number_of_executed_units: (\d+)", text)[-1])
    edges = int(re.findall(r" cov: (\d+)", text)[-1])
    print(f"{target}: {spent:.0f} s of CPU, {runs:,} inputs, {edges:,} edges, no crash", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(SOURCES)}; all by default")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time for each")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="to compile")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(SOURCES):
        parser.error(f"there is no target {', '.join(sorted(unknown))}")
    subprocess.run([ROOT / "tools/install-packages.sh", *PACKAGES], check=True)
    clean = True
    for target in arguments.targets or SOURCES:
        build(target, arguments.jobs)
        clean &= run(target, arguments.seconds)
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())
