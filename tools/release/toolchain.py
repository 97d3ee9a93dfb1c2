"""A compiler whose programs run with glibc 2.28 and GCC 7's libstdc++, and PyTorch to link with."""

import shutil
import sys
from pathlib import Path

import lief

from places import TOOLS, WORK, output_of, run

PREFIX = WORK / "toolchain"
COMPILER = PREFIX / "bin/x86_64-conda-linux-gnu-g++"
PATCHELF = PREFIX / "bin/patchelf"
OLDEST = WORK / "oldest"
LIBRARIES = WORK / "libraries"  # these are found before the toolchain's own
# Of PyTorch's 3 GB of dependencies, what linking and a run on the CPU need.
NVIDIA = ["nvidia-cuda-runtime==13.*", "nvidia-cuda-cupti==13.*", "nvidia-nccl-cu13==2.28.*"]


def prepare() -> None:
    packages = Path(__file__).with_name("toolchain.yml")
    stamp = WORK / packages.name
    if stamp.exists() and stamp.read_text() == packages.read_text():
        return
    if not shutil.which("micromamba"):
        sys.exit("the wheel is built with conda-forge's compilers; put micromamba on the PATH")
    for folder in (PREFIX, OLDEST, LIBRARIES):
        shutil.rmtree(folder, ignore_errors=True)
    create = ["micromamba", "create", "-q", "-y", "--override-channels", "-c", "conda-forge"]
    run(*create, "--prefix", PREFIX, "--file", packages)
    run(*create, "--prefix", OLDEST, "--no-deps", "libstdcxx-ng=7.5", "libgcc-ng=7.5")
    LIBRARIES.mkdir()
    write_runtime_scripts()
    patch_highway()
    shutil.copy(packages, stamp)


def write_runtime_scripts() -> None:
    """As in manylinux's own images, only what the old runtime lacks is linked statically.

    So a process has one libstdc++, the system's, which LibTorch's exceptions need.
    """
    archive = output_of(COMPILER, "-print-file-name=libstdc++.a").strip()
    (LIBRARIES / "libstdc++.so").write_text(f'INPUT("{OLDEST}/lib/libstdc++.so.6" "{archive}")\n')
    (LIBRARIES / "libgcc_s.so").write_text(f'INPUT("{OLDEST}/lib/libgcc_s.so.1" -lgcc)\n')


def patch_highway() -> None:
    """conda-forge's asks for GCC 12's runtime only to print float16 vectors, which we never do."""
    file = (PREFIX / "lib/libhwy.so.1").resolve()
    library = lief.ELF.parse(file)
    conversion = library.get_dynamic_symbol("__extendhfdf2")
    conversion.name = "abort"
    conversion.symbol_version.as_global()
    library.find_version_requirement("libgcc_s.so.1").remove_aux_requirement("GCC_12.0.0")
    file.unlink()  # it is a hard link into the cache of packages
    library.write(file)


def packages_with_torch(release: str) -> Path:
    """A folder like site-packages."""
    folder = WORK / f"packages-{release}"
    if not (folder / "nvidia").exists():
        wanted = [f"torch=={release}.*", *NVIDIA]
        run(TOOLS / "uv", "pip", "install", "--python", sys.executable, "--quiet", "--no-deps",
            "--target", folder, *wanted)  # fmt: skip
    return folder


def cmake_options() -> list[str]:
    linking = f"-L{LIBRARIES} -s -pthread -Wl,--exclude-libs,libstdc++.a,--allow-shlib-undefined"
    options = {
        "CMAKE_CXX_COMPILER": COMPILER,
        "CMAKE_MAKE_PROGRAM": TOOLS / "ninja",
        "CMAKE_PREFIX_PATH": PREFIX,
        "CMAKE_IGNORE_PREFIX_PATH": "/usr;/usr/local;/",
        "CMAKE_EXE_LINKER_FLAGS": linking,
        "CMAKE_MODULE_LINKER_FLAGS": linking,
        "HAS_MOLD": "OFF",
    }
    return [f"-D{name}={value}" for name, value in options.items()]
