"""Quantized files, judged by ONNX's checker and by ONNX Runtime."""

import subprocess

import numpy as np
import onnx
import pytest
from PIL import Image

from running import PROGRAM
from support import (
    PLAIN,
    Net,
    bitflock,
    decibels,
    evaluate,
    float_convolutions,
    operators_in,
    predict_array,
    quantize,
    run_in_onnxruntime,
    run_stage,
    unjudged_qat,
    weights_of,
    write_pictures,
)


def assert_ships_as_measured(quantized, images, folder, float_layers=0):
    theirs = run_in_onnxruntime(quantized, images, folder / "optimized.onnx")
    assert float_convolutions(folder / "optimized.onnx") == float_layers
    # Only the last layer is float, so one different code anywhere would show.
    np.testing.assert_allclose(
        predict_array(quantized, images, folder), theirs, atol=1e-5 * abs(theirs).max()
    )
    return theirs


@pytest.mark.parametrize(
    "arguments",
    [
        ["calibrate"],
        ["calibrate", "quant.per_channel=false"],
        ["qat", "train.lr=0.01"],
        ["qat", "quant.per_channel=false"],
    ],
)
def test_onnxruntime_gives_our_outputs_in_integers(arguments, model, data, images, tmp_path):
    quantized = quantize(arguments[0], model, data, tmp_path, *arguments[1:])
    outputs = assert_ships_as_measured(quantized, images, tmp_path)
    np.testing.assert_array_equal(
        run_in_onnxruntime(quantized, images, widen_weights=True), outputs
    )
    before, after = onnx.load(model).graph, onnx.load(quantized).graph
    assert (after.input, after.output) == (before.input, before.output)
    assert after.node[-1].op_type == "Gemm"


@pytest.mark.parametrize("layers", [1, 9, 29])
def test_depth_opens_no_gap_to_onnxruntime(layers, data, images, tmp_path):
    net = Net()
    tensor = net.conv("x", 3, 8, "stem")
    for layer in range(layers):
        tensor = net.node("Add", tensor, net.conv(tensor, 8, 8, f"layer{layer}", gain=0.1))
        tensor = net.node("Relu", tensor) if layer % 2 else tensor
    model = net.save(tmp_path / "float.onnx", net.classify(tensor, 8))
    quantized = quantize("calibrate", model, data, tmp_path, "quant.for_speed=false")
    assert_ships_as_measured(quantized, images, tmp_path)


@pytest.mark.parametrize("calibrator", ["max", "mse", "percentile", "entropy"])
def test_the_reported_sqnr_is_that_of_the_file(calibrator, model, data, images, tmp_path):
    settings = [*PLAIN, f"quant.calibrator={calibrator}", "eval.split=train"]
    metrics = run_stage("calibrate", model, data, tmp_path, *settings)["metrics"]
    outputs = run_in_onnxruntime(tmp_path / "model.onnx", images)
    assert metrics["sqnr"] == pytest.approx(
        decibels(outputs, run_in_onnxruntime(model, images)), abs=0.01
    )
    assert metrics["sqnr"] > 30
    assert (
        evaluate(tmp_path / "model.onnx", data, f"train.teacher={model}", "eval.split=train")
        == metrics
    )


@pytest.mark.parametrize("command", ["calibrate", "qat"])
def test_no_pair_of_weights_can_saturate(command, data, images, tmp_path):
    net = Net()
    wide = net.node("Relu", net.node("Conv", "x", net.constant(np.full((64, 3, 1, 1), 0.3))))
    sums = net.node("Conv", wide, net.constant(np.full((16, 64, 3, 3), 0.01)))
    quantized = quantize(
        command,
        net.save(tmp_path / "float.onnx", net.classify(sums, 16)),
        data,
        tmp_path,
        *["train.lr=0.01"] * (command == "qat"),
    )
    assert_ships_as_measured(
        quantized, np.concatenate([images, np.ones_like(images[:1])]), tmp_path
    )
    filters = [w for w in weights_of(quantized).values() if w.dtype == np.int8 and w.ndim > 1]
    assert len(filters) == 3
    for weights in filters:
        rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1).astype(int)
        assert abs(rows[:, :-1:2] + rows[:, 1::2]).max() <= 128


def test_saturation_may_be_allowed_for_the_full_range(model, data, tmp_path):
    quantized = quantize("calibrate", model, data, tmp_path, "quant.avoid_saturation=false")
    assert set(abs(weights_of(quantized)["block.conv.weight_q"]).max((1, 2, 3))) == {127}


@pytest.mark.parametrize("command", ["calibrate", "qat"])
@pytest.mark.parametrize("per_channel", ["true", "false"])
def test_dead_and_tiny_filters_give_their_bias(command, per_channel, data, images, tmp_path):
    net = Net()
    weights = np.array([0, 1e-40, 1e-7, -1e-7, 0]).reshape(5, 1, 1, 1) * np.ones((5, 3, 3, 3))
    bias = np.array([1, -1, 3, -2, 0])
    tensor = net.node("Conv", "x", net.constant(weights), net.constant(bias))
    copied = net.node("Conv", tensor, net.constant(np.eye(5).reshape(5, 5, 1, 1)))
    model = net.save(tmp_path / "float.onnx", copied)
    quantized = quantize(command, model, data, tmp_path, f"quant.per_channel={per_channel}")
    scales = np.concatenate(
        [w.ravel() for w in weights_of(quantized).values() if w.dtype == np.float32]
    )
    assert np.all(np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny))
    outputs = assert_ships_as_measured(quantized, images, tmp_path, float_layers=1)
    assert abs(outputs - bias.reshape(5, 1, 1)).max() <= 5 / 255


def test_a_relu_that_never_fires_gives_a_valid_model(data, images, tmp_path):
    net = Net()
    dead = net.node(
        "Relu", net.node("Conv", "x", net.constant(np.zeros((4, 3, 1, 1))), net.constant([-1] * 4))
    )
    model = net.save(tmp_path / "float.onnx", net.classify(net.conv(dead, 4, 8, "conv"), 8))
    outputs = assert_ships_as_measured(quantize("qat", model, data, tmp_path), images, tmp_path)
    assert decibels(outputs, run_in_onnxruntime(model, images)) > 30


def test_shared_weights_stay_tied_and_each_bias_gets_its_scale(data, images, tmp_path):
    net = Net()
    shared = (
        net.constant(net.random.normal(0, 0.3, (4, 3, 3, 3)), "w"),
        net.constant([1, 2, 3, 4], "b"),
    )
    magnified = net.node("Mul", "x", net.constant(100, "b_q"))
    tensor = net.node(
        "Concat", net.node("Conv", "x", *shared), net.node("Conv", magnified, *shared), axis=1
    )
    model = net.save(tmp_path / "float.onnx", net.classify(tensor, 8))
    quantized = quantize("qat", model, data, tmp_path)
    assert sum(w.shape == (4, 3, 3, 3) for w in weights_of(quantized).values()) == 1
    assert sum(w.shape == (4,) and w.dtype == np.int32 for w in weights_of(quantized).values()) == 2
    assert decibels(run_in_onnxruntime(quantized, images), run_in_onnxruntime(model, images)) > 30


def test_dynamic_sizes_stay_dynamic(data, tmp_path):
    net = Net(("N", 3, "H", "W"))
    tensor = net.conv(net.node("Relu", net.conv("x", 3, 8, "first")), 8, 3, "last")
    model = net.save(tmp_path / "float.onnx", net.node("Reshape", tensor, net.node("Shape", "x")))
    quantized = quantize("qat", model, data, tmp_path, "data.size=16")
    other_size = np.random.default_rng(0).random((2, 3, 9, 21), np.float32)
    assert (
        assert_ships_as_measured(quantized, other_size, tmp_path, float_layers=1).shape
        == other_size.shape
    )


def test_qat_continues_from_a_calibrated_file(model, data, tmp_path):
    calibrated = quantize("calibrate", model, data, tmp_path)
    settings = ["train.steps=3", f"train.teacher={model}"]
    same = unjudged_qat(calibrated, data, tmp_path / "same", *settings, "train.lr=0")
    moved = unjudged_qat(calibrated, data, tmp_path / "moved", "train.steps=3", "train.lr=0.01")
    assert operators_in(moved) == operators_in(calibrated)
    for trained, unchanged in ((same, True), (moved, False)):
        metrics = evaluate(trained, data, f"train.teacher={model}")
        assert (metrics == evaluate(calibrated, data, f"train.teacher={model}")) == unchanged


@pytest.mark.parametrize("task", ["classify", "distill"])
def test_qat_comes_closer_to_the_float_model_than_calibration(task, model, data, tmp_path):
    calibrated = run_stage("calibrate", model, data, tmp_path / "calibrated", f"task={task}")
    trained = run_stage("qat", model, data, tmp_path / "trained", f"task={task}")
    assert trained["metrics"]["sqnr"] > calibrated["metrics"]["sqnr"]


@pytest.mark.parametrize("brightest", [60, 255])
def test_histograms_hold_a_late_value_whether_or_not_it_was_foreseen(brightest, tmp_path):
    """One image of 300 is brighter than the rest: within the room that they leave, or beyond."""
    for index in range(300):
        pixels = np.random.default_rng(index).integers(0, 31, (16, 16, 3), np.uint8)
        pixels[0, 0, 0] = brightest if index == 150 else 30
        (tmp_path / "data").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"data/{index:03}.png")
    net = Net()
    model = net.save(tmp_path / "model.onnx", net.conv("x", 3, 4, "conv"))
    settings = ["quant.calibrator=percentile", "quant.percentile=100", "eval.split=train"]
    settings.append("quant.judge_images=0")
    place = ["--data", tmp_path / "data", "--out", tmp_path / "run"]
    messages = bitflock("calibrate", model, *place, *PLAIN, *settings).stderr
    assert ("finding ranges: 300/300" in messages) == (brightest == 255)
    graph = onnx.load(tmp_path / "run/model.onnx").graph
    (first,) = (node for node in graph.node if node.input[0] == "x")
    scale = weights_of(tmp_path / "run/model.onnx")[first.input[1]]
    assert scale * 255 == pytest.approx(brightest / 255, rel=1e-3)


def test_a_cpu_that_is_held_to_avx2_gives_the_same_integers(
    model, data, images, tmp_path, monkeypatch
):
    quantized = quantize("calibrate", model, data, tmp_path)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert "no AVX-512 VNNI" in bitflock("doctor").stdout
    assert_ships_as_measured(quantized, images, tmp_path)


def test_a_batch_of_one_in_the_graph_calibrates_alike_in_any_slices(tmp_path):
    net = Net((1, 3, 32, 32))
    tensor = net.node("Relu", net.conv("x", 3, 4, "conv", stride=4))
    rows = net.node("Reshape", tensor, net.integers(1, -1))
    model = net.save(
        tmp_path / "float.onnx", net.node("MatMul", rows, net.constant(net.random.random((256, 3))))
    )
    data = write_pictures(tmp_path / "data", 19, size=32)
    settings = ["eval.split=train", "quant.correct_bias=true", "quant.rounding=compensated"]
    one, eight = (
        quantize("calibrate", model, data, tmp_path / size, f"train.slice={size}", *settings)
        for size in "18"
    )
    before, single, after = (onnx.load(file).graph for file in (model, one, eight))
    assert single.node == after.node
    # A float kernel may sum in another order for another batch size.
    for pair in zip(single.initializer, after.initializer, strict=True):
        np.testing.assert_allclose(*map(onnx.numpy_helper.to_array, pair), rtol=1e-5)
    assert (after.input, after.output) == (before.input, before.output)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt", "tidl"])
def test_scores_survive_being_joined_with_pixel_coordinates(target, data, images, tmp_path):
    net = Net()
    features = net.node("Relu", net.conv("x", 3, 8, "stem"))
    boxes = net.node("Mul", net.node("Sigmoid", net.conv(features, 8, 4, "box")), net.constant(640))
    scores = net.node("Sigmoid", net.conv(features, 8, 2, "score", gain=0.5))
    model = net.save(tmp_path / "float.onnx", net.node("Concat", boxes, scores, axis=1))
    quantized = quantize("calibrate", model, data, tmp_path, f"quant.target={target}")
    error = run_in_onnxruntime(quantized, images) - run_in_onnxruntime(model, images)
    assert abs(error[:, 4:]).max() < 0.02


def test_calibrating_many_images_takes_no_more_memory(model, tmp_path):
    data = write_pictures(tmp_path / "data", 1024)

    def peak(calibrator, count):
        words = ["calibrate", model, "--data", data, "--out", tmp_path / "run", "--force"]
        words += [f"quant.calibrator={calibrator}", f"quant.images={count}", "eval.split=train"]
        command = ["/usr/bin/time", "--format=%M", PROGRAM, *words, "eval.images=0"]
        return int(subprocess.run(command, capture_output=True, check=True).stderr.split()[-1])

    for calibrator in ("max", "mse", "percentile", "entropy"):
        assert peak(calibrator, 1024) < 1.1 * peak(calibrator, 64)
