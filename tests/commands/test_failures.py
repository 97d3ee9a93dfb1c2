import json
import shutil

import numpy as np
import pytest
from PIL import Image

from support import Net, error_of, run_stage, save_classifier


def written(path, content):
    path.write_bytes(content)
    return path


def with_image(data, folder, name, content):
    shutil.copytree(data, folder / "copy")
    written(folder / "copy" / name, content)
    return folder / "copy"


def half_a_jpeg(folder):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(folder / "whole.jpg")
    return (folder / "whole.jpg").read_bytes()[:1500]


def bad_input(case, model, data, folder):
    """A model, a data folder, further arguments, and what the message must say."""
    (folder / "empty").mkdir()
    match case:
        case "missing model":
            return folder / "gone.onnx", data, [], "gone.onnx': No such file"
        case "truncated model":
            return (
                written(folder / "cut.onnx", model.read_bytes()[:5000]),
                data,
                [],
                "cut.onnx' is not an ONNX file, or is truncated",
            )
        case "not a model":
            return written(folder / "text.onnx", b"hello"), data, [], "text.onnx' is not an ONNX"
        case "missing data":
            return model, folder / "gone", [], "gone': No such file"
        case "empty data":
            return model, folder / "empty", [], "empty' holds no images"
        case "cut training image":
            return (
                model,
                with_image(data, folder, "train/red/cut.jpg", half_a_jpeg(folder)),
                [],
                "cut.jpg': Premature end",
            )
        case "cut validation image":
            cut = (data / "val/blue/000.png").read_bytes()[:200]
            return (
                model,
                with_image(data, folder, "val/red/cut.png", cut),
                [],
                "cut.png': the file is truncated",
            )
        case "empty image":
            return (
                model,
                with_image(data, folder, "train/red/none.png", b""),
                [],
                "none.png': the file is empty",
            )
        case "class count":
            return (
                save_classifier(folder / "five.onnx", 5),
                data,
                [],
                "has 3 classes, but the model scores 5",
            )
    return model, data, ["train.epoch=1"], "'train.epoch'; did you mean 'train.epochs'?"


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "case",
    [
        "missing model",
        "truncated model",
        "not a model",
        "missing data",
        "empty data",
        "cut training image",
        "cut validation image",
        "empty image",
        "class count",
        "mistyped setting",
    ],
)
def test_bad_input_gives_one_message(case, workers, model, data, tmp_path):
    model, data, arguments, expected = bad_input(case, model, data, tmp_path)
    place = ["--data", data, "--out", tmp_path / "run", "--workers", workers]
    assert expected in error_of("qat", model, *place, *arguments)
    assert not (tmp_path / "run/model.onnx").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["qat", "data.mean=[1,2]"], "data.mean has 2 values"),
        (["qat", "data.channels=gray"], "data.channels=gray does not fit"),
        (["qat", "train.steps=1", "train.epochs=1"], "give only one"),
        (["qat", "task=distill", "train.distill=0"], "needs labels"),
        (["qat", "train.head=new"], "only with 'bitflock train'"),
        (["qat", "--device", "cuda"], "--device cuda: CUDA_VISIBLE_DEVICES hides all GPUs"),
        (["qat", "--workers", "0"], "--workers"),
        (["train", "train.freeze=stm"], "'stm' matches no weight"),
        (["train", "train.freeze=*"], "leaves no weight to train"),
        (["calibrate", "eval.split=test"], "eval.split=test"),
        (["train", "train.head=new", "train.distill=0.5"], "cannot teach itself"),
        (["calibrat"], "did you mean 'calibrate'?"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(
    arguments, expected, model, data, tmp_path
):
    command, *rest = arguments
    assert expected in error_of(command, model, "--data", data, "--out", tmp_path / "run", *rest)
    assert not (tmp_path / "run").exists()


def test_all_unsupported_operators_are_named_at_once(data, tmp_path):
    net = Net()
    tensor = net.node(
        "Det", net.node("Multinomial", net.node("Multinomial", "x", name="a"), name="b"), name="c"
    )
    model = net.save(tmp_path / "model.onnx", tensor)
    assert error_of("eval", model, "--data", data).endswith("  Det: 'c'\n  Multinomial: 'a', 'b'\n")


def test_an_activation_that_is_not_finite_is_named(data, tmp_path):
    net = Net()
    logits = net.classify(net.conv(net.node("Sqrt", "x", name="root"), 3, 4, "conv"), 4)
    model = net.save(tmp_path / "model.onnx", logits)
    assert "'root_out' is infinite or NaN" in error_of(
        "calibrate", model, "--data", data, "--out", tmp_path / "run"
    )


def test_a_failed_run_says_so_and_may_be_repeated(model, data, tmp_path):
    diverging = ["train.optimizer=sgd", "train.lr=1e30", "--workers=2"]
    assert "lower train.lr" in error_of(
        "train", model, "--data", data, "--out", tmp_path, *diverging, status=1
    )
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert run_stage("train", model, data, tmp_path, "train.steps=1")["status"] == "done"


def test_a_run_is_overwritten_only_by_force_and_an_input_never(model, data, tmp_path):
    run_stage("train", model, data, tmp_path, "train.steps=1")
    first = (tmp_path / "model.onnx").read_bytes()
    place = ["--data", data, "--out", tmp_path]
    assert "--force" in error_of("calibrate", model, *place)
    assert "overwrite the input" in error_of(
        "calibrate", tmp_path / "model.onnx", *place, "--force"
    )
    error_of("calibrate", tmp_path / "gone.onnx", *place, "--force")
    assert (tmp_path / "model.onnx").read_bytes() == first
    run_stage("calibrate", model, data, tmp_path, "--force")
    assert (tmp_path / "model.onnx").read_bytes() != first
