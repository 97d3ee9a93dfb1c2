"""What predict may replace, what it reads, and how it names what it writes."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import maps
from boxes import small_cfg, write
from support import PLAIN, ROOT, Net, bitflock, error_of, run_stage

CODEC = ROOT / "tests/fixtures/format-1/codec/model.onnx"
ALL_LISTS = ["detect.write=[pictures,coco,yolo,xview]", "detect.confidence=0", "detect.max_boxes=2"]


def picture(path, level=100):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (32, 32), (level,) * 3).save(path)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def entries_in(out):
    return json.loads((out / "predictions.json").read_text())["predictions"]


@pytest.fixture(scope="module")
def models(model, box_data, tmp_path_factory):
    """For each task, a model with its settings."""
    folder = tmp_path_factory.mktemp("models")
    cfg = write(folder / "small.cfg", small_cfg())
    run_stage("train", cfg, box_data, folder / "run", "train.steps=1", "eval.images=0")
    net = Net()
    identity = net.save(folder / "identity.onnx", net.node("Identity", "x", name="y"))
    return {
        "classify": [model, *PLAIN],
        "detect": [folder / "run/model.onnx", *ALL_LISTS],
        "dense": [maps.save_segmenter(folder / "segmenter.onnx"), *PLAIN, "task=dense"],
        "codec": [CODEC],
        "distill": [identity, *PLAIN, "task=distill"],
    }


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("classify", "predictions.json"),
        ("detect", "coco.json"),
        ("detect", "yolo/a.txt"),
        ("dense", "segmentation/a.png"),
        ("codec", "pictures/a.png"),
        ("distill", "a_y_out.npy"),
    ],
)
def test_only_its_own_unchanged_files_are_replaced_without_force(task, name, models, tmp_path):
    out = tmp_path / "out"
    command = ["predict", *models[task], picture(tmp_path / "a.png"), "--out", out]
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("the truth")
    assert f": '{name}'; give another --out, or --force" in error_of(*command)
    assert contents(out) == {out / name: b"the truth"}
    bitflock(*command, "--force")
    picture(tmp_path / "a.png", 200)
    bitflock(*command)
    (out / name).write_bytes((out / name).read_bytes() + b" ")
    before = contents(out)
    assert f"'{name}'" in error_of(*command)
    assert contents(out) == before


def test_an_array_is_no_more_replaced_than_an_image(models, tmp_path):
    for name in ("in.npy", "y_out.npy"):
        np.save(tmp_path / name, np.zeros((1, 3, 16, 16), np.float32))
    command = ["predict", models["distill"][0], "--out", tmp_path]
    assert "'y_out.npy'" in error_of(*command, tmp_path / "in.npy")
    assert "overwrite the input" in error_of(*command, tmp_path / "y_out.npy", "--force")


def test_a_failure_leaves_the_earlier_predictions_whole(tmp_path):
    command = ["predict", CODEC, tmp_path / "in", "--out", tmp_path / "out", "--threads=1"]
    picture(tmp_path / "in/00.png")
    bitflock(*command)
    before = contents(tmp_path / "out")
    for index in range(20):
        picture(tmp_path / f"in/{index:02}.png", 200)
    (tmp_path / "in/last.png").touch()
    assert "last.png" in error_of(*command, "--force")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("task", ["detect", "dense", "codec"])
def test_its_own_pictures_are_no_inputs(task, models, tmp_path):
    image = picture(tmp_path / "a.png")
    for out in (tmp_path, tmp_path / "second", tmp_path):
        bitflock("predict", *models[task], tmp_path, "--out", out)
        assert [entry["image"] for entry in entries_in(out)] == [str(image)]


def test_a_folder_without_the_record_goes_by_its_predictions_json(models, tmp_path):
    out = tmp_path / "out"
    command = ["predict", *models["detect"], picture(tmp_path / "a.png"), "--out"]
    bitflock(*command, out)
    (out / ".bitflock-predicted").unlink()
    listed = json.loads((out / "predictions.json").read_text())
    del listed["predictions"][0]["files"]
    (out / "predictions.json").write_text(json.dumps(listed))
    labelled = shutil.copytree(out, tmp_path / "labelled")
    bitflock(*command, out)

    (labelled / "yolo/a.txt").write_text("0 0.5 0.5 0.1 0.1\n" * 2)
    (labelled / "coco.json").write_text('{"images": [], "annotations": []}')
    picture(labelled / "pictures/a.jpg")
    for file in labelled.glob("*/a.*"):
        os.utime(file, (0, 0))
    assert ": 'coco.json', 'pictures/a.jpg', 'yolo/a.txt';" in error_of(*command, labelled)


def test_no_name_could_be_that_of_another_input(models, tmp_path):
    expected = {
        "a/x.png": "a__x",
        "b/x.png": "b__x",
        "b/x_2.png": "x_2",
        "b/y.bmp": "b__y.bmp",
        "b/y.png": "b__y.png",
    }
    for level, name in enumerate(expected):
        picture(tmp_path / "in" / name, level)
    bitflock("predict", *models["detect"], tmp_path / "in", "--out", tmp_path / "boxes")
    assert {entry["image"]: entry["files"]["yolo"] for entry in entries_in(tmp_path / "boxes")} == {
        f"{tmp_path}/in/{name}": f"yolo/{stem}.txt" for name, stem in expected.items()
    }
    bitflock("predict", *models["distill"], tmp_path / "in", "--out", tmp_path / "raw")
    for level, stem in enumerate(expected.values()):
        written = np.load(tmp_path / f"raw/{stem.replace('.', '_')}_y_out.npy")
        assert written.mean() * 255 == pytest.approx(level, abs=0.01)
