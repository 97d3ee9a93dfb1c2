"""A file is what its runtime runs quickly, and is repaired where that is cheapest."""

import json
import sys
from collections import Counter

import numpy as np
import onnx
import pytest

from support import (
    CLASSES,
    PLAIN,
    Net,
    assert_layers_match,
    bitflock,
    decibels,
    error_of,
    inspect,
    load_images,
    operators_in,
    quantize,
    run_in_onnxruntime,
    run_stage,
    save_attention,
    save_inverted_residuals,
    save_lopsided,
    summary_of,
    write_pictures,
)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    write_pictures(folder / "val", 6, seed=1, size=64)
    return write_pictures(folder / "train", 30, size=64).parent


@pytest.fixture(scope="module")
def large_images(pictures):
    return load_images(sorted(pictures.glob("val/*/*")))


def steps_in_onnxruntime(model, images):
    optimized = model.with_name("optimized.onnx")
    run_in_onnxruntime(model, images[:1], optimized)
    return Counter(operators_in(optimized))


@pytest.mark.parametrize(("batch", "bits"), [("N", 8), (1, 8), ("N", 4)])
def test_a_planned_file_runs_as_it_was_planned(batch, bits, pictures, large_images, tmp_path):
    model = save_inverted_residuals(tmp_path / "float.onnx", batch)
    words = ["task=distill", f"quant.weight_bits={bits}"]
    written = quantize("calibrate", model, pictures, tmp_path, *words)
    steps = steps_in_onnxruntime(written, large_images)
    assert min(steps["QLinearConv"], steps["QGemm"]) > 0
    # No layer dequantizes its weights for each image, and no activation is left in pieces.
    optimized = onnx.load(written.with_name("optimized.onnx")).graph
    stored = {tensor.name for tensor in optimized.initializer}
    assert not [n for n in optimized.node if "Dequantize" in n.op_type and n.input[0] in stored]
    assert steps["Sigmoid"] <= 2
    assert assert_layers_match(written, large_images[:1], tmp_path) > 3
    assert inspect(written)["violations"] == []
    assert min(summary_of(written.parent)["expected_speedup"].values()) > 1.05

    # The file opens as the model that it was written from.
    still = ["task=distill", "train.steps=1", "train.lr=0"]
    again = quantize("qat", written, pictures, tmp_path / "again", *still)
    assert Counter(operators_in(again)) == Counter(operators_in(written))
    results = [run_in_onnxruntime(file, large_images, batch=1) for file in (again, written)]
    assert decibels(*results) > 60


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_only_what_loses_too_much_is_repaired(target, pictures, large_images, tmp_path):
    model = save_inverted_residuals(tmp_path / "float.onnx", outlier=3000)
    exact = run_in_onnxruntime(model, large_images)
    words = ["task=distill", f"quant.target={target}"]
    plain = quantize("calibrate", model, pictures, tmp_path / "plain", *words, "quant.guard=false")
    repaired = quantize("calibrate", model, pictures, tmp_path, *words)
    assert decibels(run_in_onnxruntime(plain, large_images), exact) < 18
    assert decibels(run_in_onnxruntime(repaired, large_images), exact) > 22
    assert min(summary_of(repaired.parent)["expected_speedup"].values()) > 1.05
    assert repaired.stat().st_size < 0.4 * model.stat().st_size


def test_a_model_that_int8_would_slow_down_only_shrinks(pictures, large_images, tmp_path):
    net = Net(shape=("N", 3, 64, 64))
    x = net.conv("x", 3, 24, "stem", 1)
    for layer in range(6):
        x = net.node("Tanh", net.conv(x, 24, 24, f"depthwise{layer}", 5, group=24))
    model = net.save(tmp_path / "float.onnx", x)
    words = ["--data", pictures, "--out", tmp_path / "run", *PLAIN, "task=distill"]
    assert "but not faster" in bitflock("calibrate", model, *words).stderr
    written = tmp_path / "run/model.onnx"
    assert steps_in_onnxruntime(written, large_images) == steps_in_onnxruntime(model, large_images)
    assert {layer["bits"] for layer in inspect(written)["layers"]} == {8}
    forced = quantize(
        "calibrate", model, pictures, tmp_path / "forced", "task=distill", "quant.for_speed=false"
    )
    assert steps_in_onnxruntime(forced, large_images)["QLinearConv"] == 6


@pytest.mark.parametrize("precision", ["float", "a32"])
@pytest.mark.parametrize("activation", ["Relu", "Identity"])
def test_the_runtime_does_not_quantize_a_float_layer(precision, activation, data, images, tmp_path):
    net = Net()
    x = net.node(activation, net.conv(net.conv("x", 3, 8, "stem"), 8, 8, "kept"))
    model = net.save(tmp_path / "float.onnx", net.classify(net.conv(x, 8, 8, "last"), 8))
    written = quantize(
        "calibrate", model, data, tmp_path, "task=distill", f"quant.layers=[kept={precision}]"
    )
    assert steps_in_onnxruntime(written, images)["QLinearConv"] == 2
    assert_layers_match(written, images[:1], tmp_path)


def test_openvino_takes_a_float_layer_behind_a_split(data, images, tmp_path):
    pytest.importorskip("openvino")
    net = Net()
    net.nodes.append(
        onnx.helper.make_node("Split", [net.conv("x", 3, 16, "stem")], ["left", "right"], axis=1)
    )
    x = net.node("Add", "left", net.conv("right", 8, 8, "kept", 1))
    model = net.save(tmp_path / "float.onnx", net.classify(net.conv(x, 8, 8, "last"), 8))
    words = ["quant.target=openvino", "quant.layers=[kept=a32]"]
    written = quantize("calibrate", model, data, tmp_path, "task=distill", *words)
    assert inspect(written)["violations"] == []
    assert json.loads(bitflock("verify", written.parent, "--json").stdout)["metrics"]["sqnr"] > 25


def test_linear_layers_of_a_fixed_batch_run_in_integers(data, images, tmp_path):
    model = save_attention(tmp_path / "float.onnx", batch=1)
    written = quantize("qat", model, data, tmp_path, "task=distill")
    steps = steps_in_onnxruntime(written, images)
    assert (steps["QGemm"], steps["Gemm"]) == (4, 0)
    assert inspect(written)["violations"] == []
    assert_layers_match(written, images[:1], tmp_path)


def test_a_huge_mask_costs_tidl_nothing(data, images, tmp_path):
    model = save_attention(tmp_path / "float.onnx", -1e9)
    words = ["task=distill", "quant.target=tidl", "quant.guard=false"]
    written = quantize("calibrate", model, data, tmp_path, *words)
    assert decibels(run_in_onnxruntime(written, images), run_in_onnxruntime(model, images)) > 22


@pytest.mark.parametrize(
    ("target", "runtime"),
    [("onnxruntime", "onnxruntime"), ("openvino", "openvino"), ("tidl", "onnxruntime")],
)
def test_verify_scores_and_times_the_file(target, runtime, model, data, tmp_path):
    pytest.importorskip(runtime)
    summary = run_stage("calibrate", model, data, tmp_path, f"quant.target={target}")
    found = json.loads(bitflock("verify", tmp_path, "--json").stdout)
    assert list(found) == ["runtime", "reported", "metrics", "latency_ms", "baseline_latency_ms"]
    assert (found["runtime"], found["reported"]) == (runtime, summary["metrics"])
    assert found["metrics"] == pytest.approx(summary["metrics"], abs=1)
    assert min(found["latency_ms"], found["baseline_latency_ms"]) > 0


def test_verify_names_what_it_lacks(model, data, tmp_path, monkeypatch):
    assert "holds no run" in error_of("verify", tmp_path)
    run_stage("calibrate", model, data, tmp_path / "run")
    monkeypatch.setenv("BITFLOCK_PYTHON", str(tmp_path / "python"))
    assert "set BITFLOCK_PYTHON" in error_of("verify", tmp_path / "run")
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    assert "pip install onnx onnxruntime" in error_of("verify", tmp_path / "run")


def test_the_sampling_error_is_that_of_paired_images(data, tmp_path):
    model = save_lopsided(tmp_path / "float.onnx")
    scored = write_pictures(tmp_path / "val", 32, seed=3)
    words = [*PLAIN, "quant.guard=false", f"data.val={scored}", "train.slice=1"]
    result = bitflock("calibrate", model, "--data", data, "--out", tmp_path / "run", *words)
    files = sorted(scored.glob("*/*"))
    labels = [CLASSES.index(file.parent.name) for file in files]
    before, after = (
        100.0 * (run_in_onnxruntime(file, load_images(files)).argmax(1) == labels)
        for file in (model, tmp_path / "run/model.onnx")
    )
    error = np.std(after - before, ddof=1) / np.sqrt(len(files))
    assert error > 0
    assert summary_of(tmp_path / "run")["sampling_error"]["top1"] == pytest.approx(error, rel=0.05)
    assert f"{np.mean(after - before):+.2f} ± " in result.stdout
