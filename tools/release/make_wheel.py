"""Builds the manylinux wheel into dist/."""

import argparse
import os
import shutil
import sys
from pathlib import Path

import licenses
import programs
import toolchain
from places import DIST, PLATFORM, ROOT, TOOLS, WORK, output_of, run, torch_releases

STAGE = WORK / "stage"
PYTORCHS = ["libtorch*", "libc10*", "libcudart.so.*", "libnccl.so.*"]
# From bitflock/bin/torch-*/. conda keeps LibTorch, and the libstdc++ it needs, above site-packages.
RUNPATH = ["bitflock.libs", "../..", "torch/lib", "nvidia/cu13/lib", "nvidia/nccl/lib"]


def pack(builds: list[Path]) -> Path:
    built = f"-Ccmake.define.BITFLOCK_BUILT={';'.join(map(str, builds))}"
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check",
        "--outdir", STAGE / "plain", built, ROOT)  # fmt: skip
    return next(STAGE.glob("plain/*.whl"))


def repair(wheel: Path, folder: Path) -> Path:
    """Adds the libraries, and fails if anything is too new for the platform."""
    options = ["--plat", PLATFORM, "--only-plat", *(f"--exclude={name}" for name in PYTORCHS)]
    with_patchelf = os.environ | {"PATH": f"{os.environ['PATH']}:{toolchain.PREFIX}/bin"}
    run(TOOLS / "auditwheel", "repair", wheel, *options, "--wheel-dir", folder, env=with_patchelf)
    return next(folder.glob("*.whl"))


def keep_protobuf_apart(files: Path, binaries: list[Path]) -> None:
    """conda's LibTorch loads a later protobuf, whose functions have the same names."""
    (library,) = files.glob("bitflock.libs/libprotobuf*")
    defined = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
    used = output_of("nm", "--dynamic", "--format=just-symbols", *binaries)
    names = {name for name in (defined + used).split() if "6google8protobuf" in name}
    renames = STAGE / "renames"
    renames.write_text("".join(f"{name} {name.replace('6google', '6bitflk')}\n" for name in names))
    for file in (library, *binaries):
        run(toolchain.PATCHELF, "--rename-dynamic-symbols", renames, file)


def make_wheel(releases: list[str]) -> Path:
    toolchain.prepare()
    builds = [programs.build(release) for release in releases]
    shutil.rmtree(STAGE, ignore_errors=True)
    repaired = repair(pack(builds), STAGE / "repaired")
    run(TOOLS / "wheel", "unpack", repaired, "--dest", STAGE / "files")
    (files,) = STAGE.glob("files/*")
    binaries = sorted(files.glob("bitflock/bin/*/*"))
    keep_protobuf_apart(files, [file for file in binaries if file.name == "bitflock"])
    # Unlike auditwheel's RPATH, a RUNPATH does not reach into the site's Open MPI.
    runpath = ":".join(f"$ORIGIN/../../../{folder}" for folder in RUNPATH)
    for file in binaries:
        run(toolchain.PATCHELF, "--set-rpath", runpath, file)
    carried = [file.name for file in files.glob("bitflock.libs/*")]
    folder = next(files.glob("*.dist-info")) / "licenses/carried"
    licenses.write(folder, carried, toolchain.packages_with_torch(releases[-1]))
    DIST.mkdir(exist_ok=True)
    for old in DIST.glob("bitflock-*"):
        old.unlink()
    run(TOOLS / "wheel", "pack", files, "--dest-dir", DIST)
    return next(DIST.glob("bitflock-*.whl"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help="of PyTorch, such as 2.16; by default all")
    make_wheel(parser.parse_args().releases or torch_releases())
