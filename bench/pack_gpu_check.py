"""Packs the built program, Open MPI, generated data and gpu_check.py into one folder."""

import lzma
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from running import BUILD
from workloads import RESNET20, RESNET50, YOLOV8S, export

MOST_BYTES = 60_000_000
PROGRAMS = ["bitflock", "gpu_tests", "libbitflock_cuda.so", "libtest_device.so"]
# The other machine has its own C and C++ libraries, and PyTorch brings NVIDIA's.
THEIRS = re.compile(
    r"lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|gomp|c10\w*|torch\w*|cu(?!rl)\w+|nv\w+|nccl)\.so"
)
# Workers on one host need no networks, file systems or one-sided calls.
UNUSED = re.compile(
    r"ucx|ofi|psm|openib|uct|usnic|mca_(io|osc|fs|fcoll|fbtl|sharedfp|pnet|ploc|vprotocol)_|monitoring"
)


def libraries_of(file: Path) -> set[Path]:
    listing = subprocess.run(["ldd", file], capture_output=True, text=True, check=True).stdout
    found = map(Path, re.findall(r"=> (/.+) \(0x", listing))
    return {library for library in found if not THEIRS.match(library.name)}


def mpi_files() -> list[Path]:
    """What Open MPI and PMIx look for by path, in Debian's layout."""
    patterns = ["lib/*/openmpi/lib/openmpi3/mca_*.so", "lib/*/pmix2/lib/pmix/*.so"]
    patterns += ["share/openmpi/help-*", "lib/*/pmix2/share/pmix/help-*", "share/pmix/help-*"]
    files = [file for pattern in patterns for file in Path("/usr").glob(pattern)]
    return [file for file in files if not UNUSED.search(file.name)]


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def pack_programs(folder: Path) -> None:
    programs = {name: BUILD / name for name in PROGRAMS}
    programs["mpirun"] = Path(shutil.which("mpirun") or "mpirun")
    for name, program in programs.items():
        copy(program, folder / "bin" / name)
        subprocess.run(["strip", folder / "bin" / name], check=True)
    for file in mpi_files():
        copy(file, folder / "mpi" / file.relative_to("/"))
    loaded = [*programs.values(), *(file for file in mpi_files() if file.suffix == ".so")]
    engine = next(Path("/usr/lib").glob("*/libmpi.so.40"))  # which the program loads by itself
    loaded.append(engine)
    copy(engine, folder / "lib" / engine.name)
    for library in set[Path]().union(*map(libraries_of, loaded)):
        copy(library, folder / "lib" / library.name)


def repeat(pool: torch.Tensor, model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.weight.requires_grad:
            places = torch.arange(layer.weight.numel()) % len(pool)
            layer.weight.data = pool[places].view_as(layer.weight) / layer.weight[0].numel() ** 0.5


def pack_data(folder: Path) -> None:
    RESNET20.write_images(folder / "small", 200)
    torch.manual_seed(0)
    pool = torch.randn(10007)  # weights that repeat take next to no room
    for workload in (RESNET50, YOLOV8S):
        workload.write_images(folder / workload.name, 32)
        model = workload.exportable()
        repeat(pool, model)
        file = export(model, workload.size, folder / f"{workload.name}.onnx")
        file.with_suffix(".onnx.xz").write_bytes(lzma.compress(file.read_bytes(), preset=1))
        file.unlink()


def main() -> int:
    if not (BUILD / "libbitflock_cuda.so").exists():
        sys.exit("this build has no CUDA support; it needs nvcc and a CUDA PyTorch")
    folder = BUILD / "gpu-check"
    shutil.rmtree(folder, ignore_errors=True)
    for script in ("gpu_check.py", "networks.py", "peer_steps.py", "tensorrt_engine.py"):
        copy(Path(__file__).with_name(script), folder / script)
    pack_programs(folder)
    pack_data(folder)
    size = sum(file.stat().st_size for file in folder.rglob("*"))
    print(f"packed {size / 1e6:.1f} MB into {folder}; run its gpu_check.py on a GPU")
    return 0 if size < MOST_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
