"""Class folders and images are read whole and rightly, or refused by name."""

import json
import os
import shutil
import signal
import zlib

import numpy as np
import onnx
import pytest
from PIL import Image

from running import Running
from support import (
    PLAIN,
    Net,
    at_step,
    bitflock,
    error_of,
    evaluate,
    inspect,
    results_in,
    run_stage,
    write_pictures,
)

RGB = ["red", "green", "blue"]
PERFECT = {"top1": 100, "top5": 100}


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """Scores red, green and blue, in that order."""
    net = Net()
    features = net.node("Flatten", net.node("GlobalAveragePool", "x"))
    scores = net.node("Gemm", features, net.constant(np.eye(3)), net.constant(np.zeros(3)))
    model = onnx.load(path := net.save(tmp_path_factory.mktemp("named") / "model.onnx", scores))
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(RGB)))})
    onnx.save(model, path)
    return path


@pytest.fixture
def own(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


def flatten(split, folder):
    """Moves the images out of their class folders, and returns each one's name and class."""
    files = sorted(split.glob("*/*.png"))
    folder.mkdir(exist_ok=True)
    for file in files:
        file.rename(folder / file.name)
    for name in RGB:
        (split / name).rmdir()
    return [(file.name, file.parent.name) for file in files]


def test_a_table_labels_the_validation_images(named, own):
    rows = flatten(own / "val", own / "val/images")
    table = own / "val/val_annotations.txt"
    table.write_text("".join(f"{file}\t{name}\t0\t0\t9\t9\n" for file, name in rows))
    result = bitflock("eval", named, "--data", own, "--json", *PLAIN)
    assert json.loads(result.stdout) == PERFECT | {"images": 21}
    assert (
        "data: 3 class(es) (red, green, blue); train: 43 image(s) of 3 class(es); "
        f"val: 21 image(s) of 3 class(es) by '{table}'\n"
    ) in result.stderr
    table.write_text("".join(f"{file}\t{name}\n" for file, name in rows[:9]))
    assert "has no label for 12 of 21 images" in error_of("eval", named, "--data", own, *PLAIN)


def test_splits_by_other_names_are_no_classes(named, own):
    (own / "train").rename(own / "seg_train")
    (own / "val").rename(own / "seg_test")
    assert evaluate(named, own, *PLAIN) == PERFECT | {"images": 21}
    (own / "seg_train").rename(own / "train")
    (own / "seg_test").rename(own / "eval")
    assert evaluate(named, own, *PLAIN) == PERFECT | {"images": 21}


def test_training_images_never_stand_in_for_a_split(named, own, tmp_path):
    command = ["calibrate", named, "--data", own, "--out", tmp_path / "run", *PLAIN]
    (own / "val").rename(own / "later")
    assert f"'{own}/later' is not clearly a split" in error_of(*command)
    shutil.rmtree(own / "later")
    assert "has only training images" in error_of("eval", named, "--data", own, *PLAIN)
    assert "has only a training split" in error_of(*command, f"data.val={own}")
    assert "all 43 val images are copies" in error_of(*command, f"data.val={own}/train")
    (own / "val").mkdir()
    assert f"'{own}/val' holds nothing that can be read" in error_of(*command)
    assert evaluate(named, own, *PLAIN, "eval.split=holdout")["images"] == 4


def test_a_val_of_nothing_but_copies_is_no_split(named, own, tmp_path):
    shutil.rmtree(own / "val")
    shutil.copytree(own / "train", own / "val")
    messages = bitflock("calibrate", named, "--data", own, "--out", tmp_path / "run", *PLAIN).stderr
    assert "all 43 val images are copies of training images" in messages
    assert results_in(tmp_path / "run")["summary"]["metrics"]["images"] == 4


def test_copies_of_training_images_are_named_and_not_scored(named, own, tmp_path):
    shutil.copy(own / "train/red/002.png", own / "val/red/copy.png")
    shutil.copy(own / "train/blue/042.png", own / "val/blue")
    command = ["train", named, "--data", own, *PLAIN, "train.steps=4", "eval.images=23", "--out"]
    messages = bitflock(*command, tmp_path / "whole").stderr
    assert "2 of the 23 val images are copies of training images" in messages
    assert f"'{own}/val/red/copy.png' is '{own}/train/red/002.png'" in messages
    assert results_in(tmp_path / "whole")["summary"]["metrics"]["images"] == 21
    with Running(*command, tmp_path / "cut", fault=at_step(1, "raise", signal.SIGTERM)) as run:
        assert run.finish() == 143
    bitflock("resume", tmp_path / "cut")
    assert results_in(tmp_path / "cut") == results_in(tmp_path / "whole")


def test_names_match_in_any_case_and_order_and_stay_the_models(named, own, tmp_path):
    (own / "train/red").rename(own / "train/Red")
    (own / "classes.txt").write_text("GREEN\nblue\nred\n")
    assert run_stage("calibrate", named, own, tmp_path / "run", *PLAIN)["metrics"]["top1"] == 100
    assert json.loads(inspect(tmp_path / "run/model.onnx")["metadata"]["bitflock.classes"]) == RGB
    (own / "classes.txt").unlink()
    assert evaluate(named, own, *PLAIN, "eval.split=train")["top1"] == 100


def test_only_a_new_head_renames_outputs(named, tmp_path):
    data = write_pictures(tmp_path / "data", 12, classes=["blue", "green", "crimson"])
    assert "the class 'crimson', which is not" in error_of("eval", named, "--data", data, *PLAIN)
    command = ["train", named, "--data", data, "--out", tmp_path / "run", *PLAIN, "train.steps=1"]
    assert "train.head=new" in error_of(*command)
    bitflock(*command, "train.head=new")
    names = inspect(tmp_path / "run/model.onnx")["metadata"]["bitflock.classes"]
    assert json.loads(names) == ["blue", "crimson", "green"]


@pytest.mark.parametrize("folders", [["2", "1", "0"], ["n03000000", "n02000000", "n01000000"]])
def test_folders_may_number_the_models_classes(folders, named, tmp_path):
    assert evaluate(named, write_pictures(tmp_path, 6, classes=folders), *PLAIN)["top1"] == 100


def test_labels_that_cannot_be_used_stop_the_run(named, images, tmp_path):
    write_pictures(tmp_path / "deep/photos", 6)
    assert "look like the model's classes" in error_of(
        "eval", named, "--data", tmp_path / "deep", *PLAIN
    )
    latin = write_pictures(tmp_path / "latin", 6, classes=["a", "b", os.fsdecode(b"fonc\xe9")])
    assert "class 'fonc\ufffd' is not UTF-8" in error_of("eval", named, "--data", latin, *PLAIN)
    (arrays := tmp_path / "arrays").mkdir()
    np.savez(arrays / "a.npz", x=images[:2], labels=[0, 1])
    np.savez(arrays / "b.npz", x=images[2:4])
    assert "b.npz' has none" in error_of("eval", named, "--data", arrays)


def save_deep(file, highest, bits=None):
    """Turns an 8-bit RGB file into one of 16 bits, which Pillow cannot write."""
    samples = np.rint(np.asarray(Image.open(file)) / 255 * highest).astype(">u2")
    chunks = [
        b"IHDR" + np.array(samples.shape[1::-1], ">u4").tobytes() + bytes([16, 2, 0, 0, 0]),
        *([b"sBIT" + bytes([bits] * 3)] if bits else []),
        b"IDAT" + zlib.compress(np.pad(samples.view("u1").reshape(16, -1), [(0, 0), (1, 0)])),
        b"IEND",
    ]
    framed = [(len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks]
    file.write_bytes(b"".join([b"\x89PNG\r\n\x1a\n", *framed]))


def save_floats(file, highest):
    tifffile = pytest.importorskip("tifffile")
    samples = np.asarray(Image.open(file)) * np.float32(highest / 255)
    tifffile.imwrite(file.with_suffix(".tif"), samples, photometric="rgb")
    file.unlink()


@pytest.fixture(scope="module")
def brightness(tmp_path_factory):
    """Gives the last class for any image that is nearly black or white."""
    net = Net()
    features = net.node("Flatten", net.node("GlobalAveragePool", "x"))
    weights = [[1, 0, 0, 1, 0], [0, 1, 0, 1, 0], [0, 0, 1, 1, 0]]
    scores = net.node("Gemm", features, net.constant(weights), net.constant([0, 0, 0, -1, 0.5]))
    return net.save(tmp_path_factory.mktemp("brightness") / "model.onnx", scores)


@pytest.mark.parametrize(
    ("save", "asked", "said"),
    [
        (lambda file: save_deep(file, 4095), "data.white=4095", ""),
        (lambda file: save_deep(file, 1023, bits=10), "", "white: 1023"),
        (lambda file: save_deep(file, 65535, bits=12), "", "white: 65535"),
        (lambda file: save_floats(file, 255), "data.white=255", ""),
        (lambda file: save_floats(file, 1), "", "white: 1 "),
    ],
)
def test_white_is_established_or_asked_for(save, asked, said, brightness, tmp_path):
    (write_pictures(tmp_path, 6) / "classes.txt").write_text("red\ngreen\nblue\nwhite\nblack")
    for file in list(tmp_path.glob("*/*.png")):
        save(file)
    command = ["eval", brightness, "--data", tmp_path, "--json", *PLAIN]
    if asked:
        assert asked in error_of(*command)
    result = bitflock(*command, *asked.split())
    assert (json.loads(result.stdout)["top1"], said in result.stderr) == (100, True)


def test_drawings_on_a_transparent_ground_are_seen(tmp_path):
    alpha = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    black, white = (Image.fromarray(np.dstack([0 * alpha + ink] * 3 + [alpha])) for ink in (0, 255))
    indexed = Image.fromarray(alpha)
    indexed.putpalette(bytes(768))
    (folder := tmp_path / "in").mkdir()
    black.save(folder / "0.png")
    black.convert("LA").save(folder / "1.png")
    black.save(folder / "2.webp", lossless=True)
    black.save(folder / "3.tif")
    indexed.save(folder / "4.png", transparency=bytes(range(256)))
    white.save(folder / "5.png")
    net = Net()
    model = net.save(tmp_path / "identity.onnx", net.node("Identity", "x"))
    bitflock("predict", model, folder, "--out", tmp_path / "out", *PLAIN)
    for index in range(6):
        seen = np.rint(np.load(next(tmp_path.glob(f"out/{index}_*.npy")))[0] * 255)
        np.testing.assert_array_equal(seen, [alpha if index == 5 else 255 - alpha] * 3)
