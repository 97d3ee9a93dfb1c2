"""Installs bitflock in the ways of docs/install.md, and tries each install.

The named systems need root and debootstrap: they are made fresh, and used as another user. `git`
compiles the last commit. Each install downloads PyTorch, and is removed again. On a machine without
Ubuntu's keyring, set UBUNTU_MIRROR to the URL of its archive.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TRIAL = ROOT / "tools/release/try_install.py"
FIXTURES = ROOT / "tests/fixtures/format-1"
# Debian 11, Ubuntu 22.04 and Debian 13. The first one's own Python is too old.
SYSTEMS = {"bullseye": "3.12", "jammy": None, "trixie": None}
CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"
ENTER = """set -e
mount -t proc proc "$0/proc"; mount --rbind /sys "$0/sys"; mount --rbind /dev "$0/dev"
exec chroot --userspec=1000:1000 "$0" env -i "$@"
"""
AS_USER = """set -e
cd; . /etc/os-release
echo "$PRETTY_NAME, $(getconf GNU_LIBC_VERSION), $(python3 --version), as $(id -un)"
python3 -m venv env
env/bin/pip install --quiet --no-cache-dir bitflock-*.whl
env/bin/python try_install.py fixtures --module
"""


def run(*words: object) -> None:
    subprocess.run(list(map(str, words)), check=True)


def the_wheel() -> Path:
    return next(ROOT.glob("dist/bitflock-*.whl"), None) or sys.exit("run `make wheel` first")


def make_system(suite: str, root: Path) -> None:
    python = SYSTEMS[suite]
    options = ["--variant=minbase", "--components=main" + ",universe" * (suite == "jammy")]
    options += [] if python else ["--include=python3,python3-venv"]
    mirror = os.environ.get("UBUNTU_MIRROR", "").split() if suite == "jammy" else []
    words = ["debootstrap", *options, suite, str(root), *mirror]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    if python:
        prefix = ["--prefix", root / "opt/python", "--relocate-prefix", "/opt/python"]
        run("micromamba", "create", "-q", "-y", "-c", "conda-forge", *prefix, f"python={python}")
    for file in ("etc/hosts", "etc/resolv.conf", CERTIFICATES):  # how this machine reaches packages
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("/", file), root / file)
    run("chroot", root, "useradd", "--create-home", "--uid=1000", "user")


def in_fresh_system(suite: str, folder: Path) -> None:
    root = folder / suite
    make_system(suite, root)
    home = root / "home/user"
    for file in (the_wheel(), TRIAL):
        shutil.copy(file, home)
    shutil.copytree(FIXTURES, home / "fixtures")
    variables = ["HOME=/home/user", "PATH=/opt/python/bin:/usr/bin:/bin"]
    variables += [f"PIP_CERT=/{CERTIFICATES}", "PIP_DISABLE_PIP_VERSION_CHECK=1"]
    # The mounts end with their namespace, before the folder is removed.
    run("unshare", "--mount", "sh", "-c", ENTER, root, *variables, "sh", "-c", AS_USER)


def beside_torch(folder: Path, requirement: object, torch: str) -> None:
    venv.create(folder, with_pip=True, upgrade_deps=True)
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", "--quiet", torch)
    (record,) = folder.glob("lib/*/site-packages/torch-*.dist-info/RECORD")
    written = record.stat().st_mtime_ns
    began = time.monotonic()
    run(python, "-m", "pip", "install", "--quiet", requirement)
    print(f"{requirement} took {time.monotonic() - began:.0f} s to install", flush=True)
    if not record.exists() or record.stat().st_mtime_ns != written:
        sys.exit(f"{record.parent.stem} was replaced")
    print(f"  {record.parent.stem} has stayed", flush=True)
    run(python, TRIAL, FIXTURES, "--module")


def apart(folder: Path, tool: str) -> None:
    venv.create(folder / "tool", with_pip=True)
    run(folder / "tool/bin/pip", "install", "--quiet", tool)
    os.environ.update(dict.fromkeys(("PIPX_HOME", "UV_TOOL_DIR"), str(folder / "home")))
    os.environ.update(dict.fromkeys(("PIPX_BIN_DIR", "UV_TOOL_BIN_DIR"), str(folder / "bin")))
    print(tool, flush=True)
    words = ["tool", "install"] if tool == "uv" else ["install"]
    run(folder / "tool/bin" / tool, *words, "--quiet", f"{the_wheel()}[torch]")
    linked = folder / "bin/bitflock"
    run(linked, "--version")
    run(linked.resolve().with_name("python"), TRIAL, FIXTURES)


def main() -> None:
    ways = [*SYSTEMS, "beside", "pipx", "uv", "git"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ways, default=ways)
    for way in parser.parse_args().only:
        with tempfile.TemporaryDirectory(prefix="bitflock-install-") as name:
            if way in SYSTEMS:
                in_fresh_system(way, Path(name))
            elif way == "beside":
                beside_torch(Path(name), the_wheel(), "torch==2.12.0")
            elif way == "git":
                beside_torch(Path(name), f"git+{ROOT.as_uri()}", "torch")
            else:
                apart(Path(name), way)


if __name__ == "__main__":
    main()
