"""The wheel and `cmake --install`, both made from the program that is built already."""

import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from running import BUILD, PROGRAM, wait_until
from support import ROOT, at_step, bitflock, logged_steps, summary_of


def finished(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)


def output_of(*words, **options):
    result = finished(*words, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def dynamic_entries(binary, kind):
    return re.findall(rf"\({kind}\).*\[(.+)\]", output_of("readelf", "--dynamic", binary))


@pytest.fixture(scope="module")
def torch_folder():
    if (BUILD / "torch-root").exists():
        pytest.skip("the wheel needs a build on the pinned torch")
    return Path(find_spec("torch").origin).parent


@pytest.fixture(scope="module")
def environment(tmp_path_factory, torch_folder):
    """Holds the wheel, and links that stand in for torch's 3 GB."""
    folder = tmp_path_factory.mktemp("wheel") / "an environment"
    pip = [sys.executable, "-m", "pip"]
    built = f"--config-settings=cmake.define.BITFLOCK_BUILT={BUILD}"
    output_of(*pip, "wheel", ROOT, "--no-deps", "--no-build-isolation", built, cwd=folder.parent)
    venv.create(folder, symlinks=True)
    (wheel,) = folder.parent.glob("*.whl")
    output_of(*pip, "--python", folder / "bin/python", "install", "--no-deps", "--no-index", wheel)
    (packages,) = folder.glob("lib/*/site-packages")
    for name in ("torch", "nvidia"):
        (packages / name).symlink_to(torch_folder.with_name(name))
    return folder


@pytest.fixture
def package(environment, tmp_path):
    """A copy of the installed package, for `python -m` in tmp_path. Its torch lies elsewhere."""
    return shutil.copytree(next(environment.glob("lib/*/*/bitflock")), tmp_path / "bitflock")


def as_module(environment, package, *words, **options):
    python = environment / "bin/python"
    return finished(python, "-m", "bitflock", *words, cwd=package.parent, **options)


def rename_in(binary, old, new):
    """Makes it ask for something that this machine lacks."""
    content = binary.read_bytes()
    assert old.encode() in content
    assert len(old) == len(new)
    binary.write_bytes(content.replace(old.encode(), new.encode()))


def test_the_wheel_stops_and_resumes_on_two_workers(environment, model, data, tmp_path):
    command, out = environment / "bin/bitflock", tmp_path / "run"
    words = ["qat", model, "--data", data, "--workers", "2", "train.steps=20"]
    rule = tmp_path / "rule"
    rule.write_text(at_step(3, "sleep", 1.5))
    slowed = os.environ | {"LD_PRELOAD": str(BUILD / "libfile_faults.so"), "FILE_FAULTS": str(rule)}
    with subprocess.Popen([command, *words, "--out", out], cwd=tmp_path, env=slowed) as process:
        wait_until(lambda: logged_steps(out) > 0)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, summary_of(out)["status"]) == (128 + signal.SIGTERM, "stopped")
    output_of(command, "resume", out, "--workers", 2, cwd=tmp_path)
    bitflock(*words, "--out", tmp_path / "built")
    assert (out / "model.onnx").read_bytes() == (tmp_path / "built/model.onnx").read_bytes()
    assert finished(command, "qat").returncode == 2


def test_the_wheel_needs_nothing_of_the_checkout(environment):
    (installed,) = environment.glob("lib/*/*/bitflock")
    binaries = list(installed.glob("bin/*bitflock*"))
    assert len(binaries) == 1 + (BUILD / "libbitflock_cuda.so").exists()
    for binary in binaries:
        (folders,) = dynamic_entries(binary, "R(?:UN)?PATH")
        assert str(ROOT) not in folders
        assert "not found" not in output_of("ldd", binary)
    assert (installed / "py.typed").exists()


def test_the_python_package_starts_its_own_program_without_torch(environment, model, tmp_path):
    script = "import bitflock, sys; print(len(bitflock.inspect(sys.argv[1])) > 0, *sys.modules)"
    printed = output_of(environment / "bin/python", "-c", script, model, cwd=tmp_path).split()
    assert printed[0] == "True"
    assert "torch" not in printed


def test_torch_may_lie_in_another_folder(environment, package, model, data):
    assert finished(package / "bin/bitflock", "--version").returncode == 127
    result = as_module(environment, package, "eval", model, "--data", data, "--workers", 2)
    assert (result.returncode, "top1" in result.stdout) == (0, True), result.stderr


def test_another_torch_is_refused(environment, package):
    (package.parent / "torch").mkdir()
    (package.parent / "torch/__init__.py").touch()
    (package.parent / "torch/version.py").write_text("__version__ = '2.3.1+cpu'\n")
    result = as_module(environment, package, "--version")
    assert result.returncode == 1
    assert re.fullmatch(
        r"error: .* but 2.3.1 is installed; pip install torch==\S+\n", result.stderr
    )


def test_missing_libraries_are_named_with_their_packages(environment, package):
    rename_in(package / "bin/bitflock", "libhwy.so.1", "libhwy.so.X")
    rename_in(package / "bin/bitflock", "libzip.so.4", "libzip.so.X")
    result = as_module(environment, package, "--version")
    assert (result.returncode, result.stderr) == (
        1,
        "error: cannot find libhwy.so.X, libzip.so.X; on Debian 12: apt install libhwy1 libzip4\n",
    )


def test_each_linked_library_has_a_package_in_the_message_and_the_docs():
    from bitflock._program import DEBIAN_PACKAGES

    stems = {name.partition(".so")[0] for name in dynamic_entries(PROGRAM, "NEEDED")}
    always_there = re.compile(r"lib(c|m|gcc_s|c10|torch_cpu)|ld-linux.*")
    assert {stem for stem in stems if not always_there.fullmatch(stem)} <= DEBIAN_PACKAGES.keys()
    documented = set((ROOT / "docs/install.md").read_text().split())
    assert set(DEBIAN_PACKAGES.values()) <= documented
    to_compile = set(re.findall(r"\S+-dev\b", (ROOT / "tools/setup.sh").read_text()))
    assert to_compile - documented == {"libgmock-dev", "libgtest-dev"}


def test_mpirun_is_looked_for_on_the_path_or_asked_for(environment, package, model, data):
    cache = (BUILD / "CMakeCache.txt").read_text()
    built_in = re.search(r"^MPIEXEC_EXECUTABLE:\w+=(.+)", cache, re.MULTILINE)[1]
    rename_in(package / "bin/bitflock", built_in, built_in[:-1] + "X")
    words = ["eval", model, "--data", data, "--workers", 2]
    assert as_module(environment, package, *words).returncode == 0
    result = as_module(environment, package, *words, env=os.environ | {"PATH": "/nowhere"})
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*mpirun.*apt install openmpi-bin\)\n", result.stderr)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has moved since it was installed."""
    folder = tmp_path_factory.mktemp("prefix")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "a prefix")


@pytest.fixture(scope="module")
def example(prefix):
    build = prefix.with_name("example")
    output_of("cmake", "-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", build)
    return build / "quantize"


def test_a_prefix_has_the_program_and_its_completions(prefix):
    assert output_of(prefix / "bin/bitflock", "--version") == bitflock("--version").stdout
    assert (prefix / "bin/bitflock").resolve().is_relative_to(prefix)
    module = (prefix / "bin/bitflock").resolve().with_name("libbitflock_cuda.so")
    assert module.exists() == (BUILD / module.name).exists()
    files = {"bash": "completions/bitflock", "zsh": "*/_bitflock", "fish": "*/bitflock.fish"}
    for shell, pattern in files.items():
        (script,) = prefix.glob(f"share/{shell}*/{pattern}")
        assert script.read_text() == bitflock("completion", shell).stdout


def test_the_example_links_and_runs(example, model, data, tmp_path):
    assert bitflock("--version").stdout.strip() in finished(example).stderr
    assert not any("torch" in name for name in dynamic_entries(example, "NEEDED"))
    shutil.copy(model, tmp_path / "-a=b.onnx")
    result = finished(example, "-a=b.onnx", data, "--run", cwd=tmp_path)
    assert (result.returncode, "20/20" in result.stderr) == (0, True), result.stderr
    printed = {name: float(value) for name, value in map(str.split, result.stdout.splitlines())}
    assert printed == pytest.approx(summary_of(tmp_path / "--run")["metrics"], rel=1e-5)

    result = finished(example, model, data, "--run", cwd=tmp_path)
    assert result.returncode == 2
    assert re.fullmatch(r"not quantized: '\./--run' already holds a run.*\n", result.stdout)
