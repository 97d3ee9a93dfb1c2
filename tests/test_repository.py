"""The rules of the source tree, and the pages that must match the program."""

import re
from pathlib import Path

import pytest

from support import ROOT, bitflock

FOLDERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
SOURCES = [path for path in (ROOT / "bitflock").rglob("*") if path.is_file()]
STAGES = list((ROOT / "bitflock/stages").iterdir())


def includes():
    for source in SOURCES:
        folder = source.relative_to(ROOT / "bitflock").parts[0]
        for header in re.findall(r'^#include [<"](.+)[>"]', source.read_text(), re.MULTILINE):
            yield source, folder, header


def test_a_folder_includes_only_those_above_it():
    assert sorted(FOLDERS) == sorted(path.name for path in (ROOT / "bitflock").iterdir())
    for source, folder, header in includes():
        if header.startswith("bitflock/"):
            assert FOLDERS.index(header.split("/")[1]) <= FOLDERS.index(folder), (source, header)


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        (("bitflock/fleet/mpi_library.h", "nccl.h", "bitflock/fleet/transport.h"), ["fleet"]),
        (("hwy/",), ["kernels"]),
        (("onnx-ml",), ["graph"]),
        (("ATen/", "c10/", "torch/"), FOLDERS[2:-1]),
        (("torch/torch.h", "ATen/ATen.h"), []),  # each costs seconds in every file
    ],
)
def test_libraries_stay_in_their_folders(headers, allowed):
    assert [
        s
        for s, folder, header in includes()
        if header.startswith(headers) and folder not in allowed
    ] == []


def test_the_public_header_needs_only_the_standard_library():
    (header,) = (ROOT / "cpp/include").rglob("*.h")
    assert re.findall(r"^#include (?!<\w+>).*", header.read_text(), re.MULTILINE) == []


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == bitflock("settings", "--markdown").stdout


def test_only_the_tables_compare_names_of_tasks_stages_and_targets():
    settings = (ROOT / "docs/settings.md").read_text()
    choices = re.findall(r"^\| `(?:task|quant.target)` .*one of (.*?) \|", settings, re.MULTILINE)
    stages = re.findall(r'\.name = "(\w+)"', "".join(map(Path.read_text, STAGES)))
    names = {*", ".join(choices).split(", "), *stages} - {"train"}  # which is also a split
    assert {"qat", "detect", "tidl"} < names
    name = f'"(?:{"|".join(names)})"'
    comparison = rf'[=!]= (?:Settings::Value\()?{name}|is\("[\w.]+", {name}|'
    comparison += '(?:command|name|stage) [=!]= "eval"|command [=!]= "train"'
    found = {
        str(source.relative_to(ROOT / "bitflock"))
        for source in SOURCES
        for compared in re.findall(comparison, source.read_text())
        if source.parent.name not in re.findall(r"\w+", compared)  # a task knows its own name
    }
    # These are the words of Ultralytics' metadata.
    assert found <= {"workspace/stated_preprocessing.cpp"}
