"""What a model takes and gives is established from evidence, or asked for."""

import json
import re
import shlex
import shutil

import numpy as np
import onnx
import pytest
import yaml

import maps
from support import PLAIN, Net, bitflock, error_of, evaluate, run_stage, write_pictures
from swatches import (
    NAMES,
    NORMALIZATIONS,
    bare_net,
    nearest_colour,
    save_colour_model,
    write_swatches,
)

ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "names": str(dict(enumerate(NAMES)))}


@pytest.fixture(scope="module")
def swatches(tmp_path_factory):
    root = tmp_path_factory.mktemp("swatches")
    write_swatches(root / "train", 12, 1)
    write_swatches(root / "val", 4, 2)
    return root


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    return write_swatches(tmp_path_factory.mktemp("unlabelled"), 2, labelled=False)


def predictions(model, images, *settings):
    out = model.with_suffix(".predicted")
    bitflock("predict", model, images, "--out", out, *settings)
    return json.loads((out / "predictions.json").read_text())["predictions"]


def assert_names_all(model, images, *settings):
    found = predictions(model, images, *settings)
    assert [entry["class"] for entry in found] == np.arange(len(NAMES)).repeat(2).tolist()
    return found


def stored(model, key):
    return yaml.safe_load({p.key: p.value for p in onnx.load(model).metadata_props}[key])


@pytest.mark.parametrize(
    ("name", "order"),
    [(name, "bgr" if name == "caffe" else "rgb") for name in NORMALIZATIONS]
    + [("unit", "bgr"), ("imagenet", "bgr")],
)
def test_labels_show_the_normalization_and_the_file_keeps_it(name, order, swatches, tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", name, order)
    messages = bitflock("calibrate", model, "--data", swatches, "--out", tmp_path / "run").stderr
    assert re.search(
        rf"input: .*by the labels, which fit data.normalize={name}.* training", messages
    )
    written = tmp_path / "run/model.onnx"
    assert stored(written, "bitflock.data.channels") == order
    for key, values in zip(("mean", "std"), NORMALIZATIONS[name], strict=True):
        right = values[::-1] if order == "bgr" else values
        np.testing.assert_allclose(np.resize(stored(written, f"bitflock.data.{key}"), 3), right)


@pytest.mark.parametrize("command", ["calibrate", "qat", "eval", "predict", "inspect"])
def test_without_evidence_the_words_to_add_are_given(command, unlabelled, tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", "signed")
    inputs = [unlabelled] if command == "predict" else ["--data", unlabelled]
    out = [] if command in ("eval", "inspect") else ["--out", tmp_path / "out"]
    message = error_of(command, model, *inputs, *out)
    assert all(f"data.normalize={name}" in message for name in NORMALIZATIONS)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_each_name_stands_for_its_numbers(name, unlabelled, tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", name, "bgr" if name == "caffe" else "rgb")
    assert_names_all(model, unlabelled, f"data.normalize={name}")


def test_half_a_normalization_and_two_of_them_are_refused(swatches, tmp_path):
    command = ["eval", save_colour_model(tmp_path / "model.onnx", "unit"), "--data", swatches]
    assert "without data.std" in error_of(*command, "data.mean=0")
    assert "only one of the two" in error_of(*command, "data.normalize=unit", "data.std=0.5")


def test_a_nearer_normalization_replaces_a_recipes(swatches, tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", "unit")
    run_stage("calibrate", model, swatches, tmp_path / "a", "data.normalize=signed")
    for out, words in (("b", ["data.normalize=unit"]), ("c", PLAIN)):
        bitflock("run", tmp_path / "a/recipe.yaml", "--out", tmp_path / out, *words)
        assert stored(tmp_path / out / "model.onnx", "bitflock.data.std") == [1]


@pytest.mark.parametrize("odd", [([0.2] * 3, [0.5] * 3), ([0.45] * 3, [0.1] * 3)])
def test_the_best_of_the_usual_ones_is_not_taken_for_an_unusual_one(odd, swatches, tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", odd)
    assert "data.mean and data.std" in error_of("eval", model, "--data", swatches)


def test_a_run_chooses_nothing_on_the_scored_images(swatches, unlabelled, tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", "signed")
    command = [model, "--data", unlabelled, f"data.val={swatches / 'train'}"]
    message = error_of("calibrate", *command, "--out", tmp_path / "run")
    assert "point to 'data.normalize=signed'" in message


def test_masks_show_the_normalization(segmenter, map_data, tmp_path):
    model = onnx.load(segmenter)
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "bare.onnx")
    assert evaluate(tmp_path / "bare.onnx", map_data) == evaluate(segmenter, map_data)


@pytest.mark.parametrize(
    ("metadata", "name"),
    [(ULTRALYTICS, "unit"), ({"stride": "32", "names": str(NAMES)}, "imagenet")],
    ids=["Ultralytics", "YOLOv5"],
)
def test_an_exporters_metadata_gives_the_normalization(metadata, name, unlabelled, tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", name, metadata=metadata)
    assert assert_names_all(model, unlabelled)[0]["name"] == NAMES[0]


def test_a_config_beside_the_model_gives_its_normalization_and_classes(unlabelled, tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", "signed")
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = {"image_processor_type": "ViTImageProcessor", "do_normalize": True, "size": 4}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor | halves))
    config = {"model_type": "vit", "id2label": dict(enumerate(NAMES))}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert assert_names_all(model, unlabelled)[-1]["name"] == NAMES[-1]


def test_an_exporters_word_does_not_stand_against_the_labels(tmp_path):
    model = save_colour_model(tmp_path / "model.onnx", "raw", metadata=ULTRALYTICS)
    message = error_of("eval", model, "--data", write_swatches(tmp_path / "data", 8))
    assert re.search("Ultralytics' metadata, looks wrong.* with data.normalize=raw", message)


def per_channel(values):
    return np.reshape(values, (1, 3, 1, 1))


MEAN, DEVIATION = map(np.array, NORMALIZATIONS["imagenet"])
FRONTS = {
    "fractions": ("imagenet", "rgb", [("Sub", per_channel(MEAN)), ("Div", per_channel(DEVIATION))]),
    "levels": ("unit", "rgb", [("Div", 255)]),
    "levels to signed": ("signed", "rgb", [("Mul", 1 / 127.5), ("Add", -1)]),
    "fractions to signed": ("signed", "rgb", [("Mul", 2), ("Sub", 1)]),
    "blue first": ("caffe", "bgr", [("Sub", per_channel(255 * MEAN[::-1]))]),
}


@pytest.mark.parametrize("front", FRONTS)
def test_a_graph_that_normalizes_is_not_normalized_for(front, unlabelled, tmp_path):
    name, order, nodes = FRONTS[front]
    net, x = bare_net(), "x"
    for op, constant in nodes:
        x = net.node(op, x, net.constant(constant))
    model = net.save(tmp_path / "model.onnx", nearest_colour(net, x, name, order))
    assert_names_all(model, unlabelled)


@pytest.mark.parametrize(("op", "constant"), [("Mul", 1.5), ("Add", 0.01), ("Pow", 2)])
def test_other_arithmetic_in_front_is_no_evidence(op, constant, unlabelled, tmp_path):
    net = bare_net()
    x = net.node(op, "x", net.constant(constant))
    model = net.save(tmp_path / "model.onnx", nearest_colour(net, x, "unit"))
    assert "data.normalize" in error_of("predict", model, unlabelled, "--out", tmp_path / "out")


@pytest.mark.parametrize("settings", [[], ["data.normalize=unit"]])
def test_a_renamed_class_does_not_shift_the_others(settings, swatches, tmp_path):
    data = shutil.copytree(swatches, tmp_path / "data")
    for split in data.iterdir():
        (split / "brick").rename(split / "rust")
    model = save_colour_model(tmp_path / "model.onnx", "unit")
    message = error_of("calibrate", model, "--data", data, "--out", tmp_path / "run", *settings)
    order = message.split("far better: ")[1].strip().split(", ")
    assert order == ["rust", *NAMES[1:]]
    (data / "classes.txt").write_text("\n".join(order))
    assert evaluate(model, data, *settings)["top1"] == 100


def test_each_sigmoid_is_its_own_probability(unlabelled, tmp_path):
    net = bare_net()
    ones = net.node("Flatten", net.node("GlobalAveragePool", "x"))
    logits = net.node("Gemm", ones, net.constant(np.zeros((3, 3))), net.constant([2, 1, -3]))
    model = net.save(tmp_path / "model.onnx", net.node("Sigmoid", logits))
    top = predictions(model, unlabelled, *PLAIN)[0]["top"]
    assert [entry["probability"] for entry in top] == pytest.approx(1 / (1 + np.exp([-2, -1, 3])))


@pytest.mark.parametrize("ending", [[], ["Sigmoid"], ["Sigmoid", "Squeeze"]])
def test_one_output_chooses_between_two_classes(ending, tmp_path):
    net, names = bare_net(), ["coal", "slate"]
    both = nearest_colour(net, "x", "unit", names=names)
    x = net.node("MatMul", both, net.constant([[-10], [10]]))
    for op in ending:
        x = net.node(op, x, *([net.integers(1)] if op == "Squeeze" else []))
    model = net.save(tmp_path / "model.onnx", x)
    data = write_swatches(tmp_path / "data", 10, names=names)
    assert evaluate(model, data, *PLAIN)["top1"] == 100
    words = [*PLAIN, "train.steps=3", "eval.split=train"]
    assert run_stage("train", model, data, tmp_path / "run", *words)["metrics"]["top1"] == 100
    best = predictions(tmp_path / "run/model.onnx", data / "coal")[0]
    assert (best["name"], best["probability"] > 0.9) == ("coal", True)


def test_labels_that_cannot_be_used_stop_training_and_scoring(box_data, tmp_path):
    net = Net((1, 3, 64, 64))
    model = net.save(tmp_path / "model.onnx", net.conv("x", 3, 8, "head", stride=16))
    out = ["--out", tmp_path / "run"]
    assert "cannot learn from labels" in error_of("train", model, "--data", box_data, *out)
    assert "cannot be scored by labels" in error_of("eval", model, "--data", box_data)
    assert "not with the labels" in bitflock("calibrate", model, "--data", box_data, *out).stderr


def test_the_kind_of_a_lone_map_is_asked_for_where_two_targets_fit(map_data, tmp_path):
    model = maps.save_segmenter(tmp_path / "model.onnx", classes=1)
    assert "add dense.heads=" in error_of("eval", model, "--data", map_data)
    assert "depth_error" in evaluate(model, map_data, "dense.heads=depth")


@pytest.fixture
def photos(tmp_path):
    return write_pictures(tmp_path / "data/val", 60).parent


def colour_model(path, order, offsets=(0, 0, 0)):
    """Scores each of these channels by its mean."""
    net = Net()
    means = net.node("Flatten", net.node("GlobalAveragePool", "x"))
    weights = net.constant(np.eye(3)[order])
    return net.save(path, net.node("Gemm", means, weights, net.constant(offsets), transB=1))


def warnings_of(*command):
    return [line for line in bitflock(*command).stderr.splitlines() if line.startswith("warning")]


@pytest.mark.parametrize(
    ("order", "offsets"),
    [([0, 1, 2], (0, 0, 0)), ([2, 1, 0], (20, 0, -20))],
    ids=["bgr", "0 to 255"],
)
def test_a_far_better_preprocessing_is_named_and_can_be_pasted(order, offsets, photos, tmp_path):
    model = colour_model(tmp_path / "model.onnx", order, offsets)
    words = [*PLAIN, "data.channels=rgb", "--workers=2"]
    (warning,) = warnings_of("eval", model, "--data", photos, *words)
    assert "looks wrong: top1 is 33.3 on 60 images, but 100.0 with" in warning
    advice = shlex.split(warning.split(" with ")[1])
    assert evaluate(model, photos, *advice)["top1"] == 100
    assert warnings_of("eval", model, "--data", photos, *advice) == []


def test_an_order_that_nobody_chose_does_not_stand_against_the_labels(photos, tmp_path):
    model = colour_model(tmp_path / "model.onnx", [0, 1, 2])
    assert "data.channels=bgr" in error_of("eval", model, "--data", photos, *PLAIN)


def test_guessing_is_named_before_the_work(photos, tmp_path):
    model = colour_model(tmp_path / "model.onnx", [1, 1, 1])
    messages = bitflock(
        "calibrate",
        model,
        "--data",
        photos / "val",
        "eval.split=train",
        "--out",
        tmp_path / "run",
    ).stderr
    assert messages.index("scores near chance") < messages.index("finding ranges")
    unscored = ["--out", tmp_path / "long", "eval.images=0", "train.batch=1", "train.steps=100"]
    assert "near chance" in warnings_of("qat", model, "--data", photos / "val", *unscored)[0]
