""".npy and .npz files as data."""

import numpy as np
import pytest

from support import (
    CLASSES,
    PLAIN,
    Net,
    decibels,
    error_of,
    evaluate,
    outputs_in_onnxruntime,
    port,
    run_stage,
    weights_of,
)


@pytest.fixture(scope="module")
def labels(data):
    return np.array([CLASSES.index(path.parent.name) for path in sorted(data.glob("train/*/*"))])


def one_archive(folder, images, labels):
    np.savez(folder / "all.npz", images=images, labels=labels, names=np.array(["text"]))
    return folder / "all.npz"


def compressed_split_in_doubles(folder, images, labels):
    np.savez_compressed(folder / "train.npz", x=images.astype(">f8"), y=np.eye(3)[labels])
    return folder


def column_major_batches(folder, images, labels):
    for part in np.array_split(np.arange(len(images)), 4):
        np.savez(folder / f"{part[0]:03}.npz", np.asfortranarray(images[part]), label=labels[part])
    return folder


def class_folders(folder, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / CLASSES[label]).mkdir(exist_ok=True)
        np.save(folder / CLASSES[label] / f"{index:03}.npy", image[None] if index % 2 else image)
    return folder


def a_stack_for_each_class(folder, images, labels):
    for label, name in enumerate(CLASSES):
        (folder / "train" / name).mkdir(parents=True)
        np.save(folder / "train" / name / "all.npy", images[labels == label, None])
    return folder


@pytest.mark.parametrize(
    "write",
    [
        one_archive,
        compressed_split_in_doubles,
        column_major_batches,
        class_folders,
        a_stack_for_each_class,
    ],
)
def test_arrays_give_what_their_images_give(write, model, data, images, labels, tmp_path):
    (tmp_path / "data").mkdir()
    arrays = write(tmp_path / "data", images, labels)
    expected = run_stage("calibrate", model, data, tmp_path / "images", *PLAIN, "eval.split=train")
    actual = run_stage("calibrate", model, arrays, tmp_path / "arrays", "eval.split=train")
    assert actual["metrics"] == pytest.approx(expected["metrics"])
    np.testing.assert_equal(
        weights_of(tmp_path / "arrays/model.onnx"), weights_of(tmp_path / "images/model.onnx")
    )


@pytest.fixture
def stereo(tmp_path):
    net = Net(("N", 5, "H", "W"))
    both = net.node("Concat", "x", net.node("Mul", "right", "gain"), axis=1)
    tensor = net.conv(net.node("Relu", net.conv(both, 7, 8, "stem")), 8, 1, "head")
    inputs = [port("right", ("N", 2, "H", "W")), port("gain", ())]
    return net.save(tmp_path / "stereo.onnx", tensor, inputs=inputs)


def pair(side, count=3):
    random = np.random.default_rng(side)
    left, right = (random.random((count, channels, side, 9), np.float32) for channels in (5, 2))
    return {"x": left, "right": right, "gain": np.array(2, np.float32)}


def test_several_inputs_of_sizes_that_vary(stereo, tmp_path):
    (tmp_path / "data").mkdir()
    for side in range(8, 14):
        np.savez(tmp_path / f"data/{side}.npz", **pair(side))
    run_stage(
        "qat",
        stereo,
        tmp_path / "data",
        tmp_path / "run",
        "train.steps=3",
        "quant.correct_bias=true",
    )
    quantized = tmp_path / "run/model.onnx"
    (actual,), (exact,) = (outputs_in_onnxruntime(file, pair(20)) for file in (quantized, stereo))
    assert decibels(actual, exact) > 30
    assert evaluate(quantized, tmp_path / "data", f"train.teacher={stereo}")["images"] == 18


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"right": None}, "input 'right' needs an array of that name"),
        (
            {"right": np.zeros((3, 8, 9, 2))},
            "[right]' is [3, 8, 9, 2], but the model's input 'right' is [N,2,H,W]",
        ),
        ({"right": np.zeros((2, 2, 8, 9))}, "has 2 samples"),
        ({"labels": np.array([0, -1, 2])}, "class number"),
    ],
)
def test_arrays_that_do_not_fit_are_named(change, expected, stereo, tmp_path):
    arrays = {name: value for name, value in (pair(8) | change).items() if value is not None}
    np.savez(tmp_path / "data.npz", **arrays)
    assert expected in error_of("eval", stereo, "--data", tmp_path / "data.npz")


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_truncated_file_is_named(save, model, images, tmp_path):
    path = tmp_path / ("data.npy" if save is np.save else "data.npz")
    save(path, images)
    path.write_bytes(path.read_bytes()[:-100])
    message = error_of("eval", model, "--data", path)
    assert path.name in message
    assert "truncated" in message


def test_images_cannot_fill_two_inputs(stereo, data):
    assert ".npz" in error_of("eval", stereo, "--data", data, "data.size=16")
