"""A run that exits with 0 has made a good model, and has chosen nothing on the scored images."""

import shutil

import pytest
import yaml

from support import (
    PLAIN,
    bitflock,
    decibels,
    error_of,
    inspect,
    load_images,
    run_in_onnxruntime,
    run_stage,
    save_lopsided,
    steps,
    summary_of,
    write_pictures,
)
from swatches import save_colour_model, write_swatches


def float_layers(run):
    return [layer["node"] for layer in inspect(run / "model.onnx")["layers"] if layer["bits"] > 8]


def distance(run, model, images):
    return decibels(*(run_in_onnxruntime(file, images) for file in (run / "model.onnx", model)))


def assert_failed(run):
    assert summary_of(run)["status"] == "failed"
    assert not (run / "model.onnx").exists()
    assert (run / "report.html").exists()
    assert any((run / "checkpoint").glob("*.ckpt"))


@pytest.mark.parametrize(
    ("command", "classifies", "target"),
    [
        ("calibrate", True, "onnxruntime"),
        ("calibrate", False, "openvino"),
        ("calibrate", False, "tensorrt"),
        ("qat", True, "onnxruntime"),
    ],
)
def test_a_model_that_int8_ruins_is_rescued(command, classifies, target, data, images, tmp_path):
    model = save_lopsided(tmp_path / "float.onnx", classifies=classifies)
    pictures = data / "train"
    words = [*PLAIN, *steps(command, 3), f"quant.target={target}"]
    run_stage(command, model, pictures, tmp_path / "plain", *words, "quant.weight_bits=8")
    assert distance(tmp_path / "plain", model, images) < 10
    assert float_layers(tmp_path / "plain") == []

    out = tmp_path / "run"
    messages = bitflock(command, model, "--data", pictures, "--out", out, *words).stderr
    assert "quant.guard raised 1 layer(s): [mixer=float]" in messages
    assert distance(out, model, images) > 20
    assert float_layers(out) == ["mixer"]
    assert inspect(out / "model.onnx")["violations"] == []

    bitflock("run", out / "recipe.yaml", "--out", tmp_path / "again")
    assert (tmp_path / "again/model.onnx").read_bytes() == (out / "model.onnx").read_bytes()


@pytest.mark.parametrize("command", ["calibrate", "qat"])
def test_a_model_that_cannot_be_rescued_is_not_handed_over(command, data, tmp_path):
    model = save_lopsided(tmp_path / "float.onnx", 1e7)
    words = ["--data", data, "--out", tmp_path / "run", *PLAIN, "quant.target=tidl"]
    assert "too far from its float" in error_of(
        command, model, *words, *steps(command, 3), status=1
    )
    assert_failed(tmp_path / "run")


def test_only_the_last_stage_is_judged(data, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("stages: [calibrate, qat, eval]")
    words = ["--model", save_lopsided(tmp_path / "float.onnx"), "--data", data, *PLAIN]
    message = error_of("run", recipe, *words, "--out", tmp_path / "run", "train.steps=2", status=1)
    assert "after training" in message
    assert (tmp_path / "run/stages/1-calibrate.onnx").exists()
    assert_failed(tmp_path / "run")


def test_a_recipes_guard_yields_to_bits_that_are_chosen_later(data, tmp_path):
    run_stage("calibrate", save_lopsided(tmp_path / "float.onnx"), data, tmp_path / "a", *PLAIN)
    bitflock("run", tmp_path / "a/recipe.yaml", "--out", tmp_path / "b", "quant.weight_bits=8")
    assert float_layers(tmp_path / "b") == []


@pytest.mark.parametrize("words", [[], ["quant.max_drop=1"]])
def test_the_scored_images_decide_nothing(words, data, tmp_path):
    model = save_lopsided(tmp_path / "float.onnx")
    other = tmp_path / "other"
    shutil.copytree(data / "train", other / "train")
    write_pictures(other / "val", 3, seed=9)
    files = []
    for name, folder in (("a", data), ("b", other)):
        run_stage("calibrate", model, folder, tmp_path / name, *PLAIN, *words)
        files.append((tmp_path / name / "model.onnx").read_bytes())
    assert files[0] == files[1]
    assert yaml.safe_load((tmp_path / "a/recipe.yaml").read_text())["quant"]["judge_images"] == 8


@pytest.fixture
def colours(tmp_path):
    """A model that is right, and its data."""
    model = save_colour_model(tmp_path / "float.onnx", "unit")
    write_swatches(tmp_path / "data/val", 2, 1)
    return model, write_swatches(tmp_path / "data/train", 10).parent


@pytest.mark.parametrize("words", [[], ["train.distill=0"], ["quant.weight_bits=8"]])
def test_qat_never_ends_worse_than_its_calibration(words, colours, tmp_path):
    model, data = colours
    harmful = [*PLAIN, "train.lr=3", "train.steps=5", "train.schedule=constant", *words]
    result = bitflock("qat", model, "--data", data, "--out", tmp_path / "qat", *harmful)
    assert "the model from before it is kept" in result.stderr
    assert summary_of(tmp_path / "qat")["metrics"]["top1"] == 100
    images = load_images(sorted(data.glob("val/*/*")))
    assert distance(tmp_path / "qat", model, images) > 30


@pytest.mark.parametrize(
    ("rate", "symptom"), [("1e38", "infinite|NaN"), ("1e20", "diverged"), ("300", "collapsed")]
)
def test_training_that_went_wrong_leaves_no_model(rate, symptom, colours, tmp_path):
    model, data = colours
    words = [*PLAIN, f"train.lr={rate}", "train.steps=1", "train.warmup=0"]
    message = error_of("train", model, "--data", data, "--out", tmp_path / "run", *words, status=1)
    assert any(word in message for word in symptom.split("|"))
    assert_failed(tmp_path / "run")


def test_a_codec_that_diverged_leaves_no_model(data, tmp_path):
    words = [
        "codec.widths=[4,4]",
        "data.size=64",
        "train.batch=2",
        "train.steps=1",
        "train.lr=1e20",
    ]
    error_of("train", "zoo:mbt2018-mean", "--data", data, "--out", tmp_path, *words, status=1)
    assert not (tmp_path / "model.onnx").exists()
