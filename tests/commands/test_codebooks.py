"""Codebook files, judged by ONNX's checker and by ONNX Runtime."""

import signal

import numpy as np
import onnx
import pytest

import maps
from running import Running, file_fault
from support import (
    PLAIN,
    Net,
    bitflock,
    decibels,
    error_of,
    float_convolutions,
    inspect,
    operators_in,
    outputs_in_onnxruntime,
    port,
    predict_array,
    quantize,
    results_in,
    run_in_onnxruntime,
    run_stage,
    summary_of,
    weights_of,
)

UNTUNED = "train.steps=0"


def save_varied(path, shape=("N", 3, 16, 16)):
    """Has a residual, a gate, and 1x1, depthwise, grouped and transposed layers."""
    net = Net(shape)
    stem = net.node("Relu", net.norm(net.conv("x", 3, 32, "stem", stride=2), 32, "stem.norm"))
    x = net.node("Relu", net.conv(stem, 32, 256, "expand", 1))
    x = net.node("Relu", net.conv(x, 256, 256, "depthwise", group=256))
    gate = net.conv(net.node("GlobalAveragePool", x), 256, 256, "gate", 1)
    x = net.conv(net.node("Mul", x, net.node("Sigmoid", gate)), 256, 32, "project", 1)
    x = net.node("Relu", net.node("Add", net.norm(x, 32, "project.norm"), stem))
    x = net.node("Relu", net.conv(net.conv(x, 32, 32, "dense"), 32, 32, "grouped", group=4))
    weights = net.constant(net.random.normal(0, 0.2, (32, 32, 2, 2)), "up.weight")
    x = net.node("ConvTranspose", x, weights, name="up", strides=[2, 2])
    x = net.node("Flatten", net.node("GlobalAveragePool", net.node("Relu", x)))
    x = net.node("MatMul", x, net.constant(net.random.normal(0, 0.2, (32, 64))), name="hidden")
    x = net.node("Relu", net.node("Add", x, net.constant(np.full(64, 0.1))))
    weights = net.constant(net.random.normal(0, 0.2, (3, 64)))
    return net.save(path, net.node("Gemm", x, weights, name="fc", transB=1))


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    return save_varied(tmp_path_factory.mktemp("varied") / "varied.onnx")


@pytest.fixture(scope="module")
def coded(varied, data, tmp_path_factory):
    return quantize("codebook", varied, data, tmp_path_factory.mktemp("coded"))


def layers_of(model):
    return {layer["node"]: layer for layer in inspect(model)["layers"]}


def weights_in_onnxruntime(model, name):
    """What the layer multiplies by, once the runtime has looked it up."""
    loaded = onnx.load(model)
    (node,) = (node for node in loaded.graph.node if node.name == name)
    loaded.graph.output.append(port(node.input[1], None))
    image = np.zeros((1, 3, 16, 16), np.float32)
    return outputs_in_onnxruntime(loaded.SerializeToString(), {"x": image})[-1]


def test_every_kind_of_layer_shrinks_and_ships_as_measured(varied, coded, images, tmp_path):
    sizes = {name: (x.get("block"), x.get("codewords")) for name, x in layers_of(coded).items()}
    assert sizes == {
        "stem": (None, None),
        "expand": (4, 256),
        "depthwise": (9, 32),
        "gate": (4, 256),
        "project": (4, 256),
        "dense": (9, 128),
        "grouped": (9, 32),
        "up": (8, 64),
        "hidden": (4, 64),
        "fc": (None, None),
    }
    assert coded.stat().st_size < varied.stat().st_size / 7
    theirs = run_in_onnxruntime(coded, images)
    np.testing.assert_allclose(predict_array(coded, images, tmp_path), theirs, atol=1e-4)
    assert {node.domain for node in onnx.load(coded).graph.node} == {""}


def test_the_counts_are_those_of_the_file(coded):
    facts, stored = inspect(coded), weights_of(coded)
    dense = layers_of(coded)["dense"]
    assert dense["counted_bytes"] == 1024 * 7 // 8 + 2 * 128 * 9 + 4 * 32
    by_type = {
        kind: sum(w.nbytes for w in stored.values() if w.dtype == kind)
        for kind in ("uint8", "float16", "float32")
    }
    # Narrow indices keep whole bytes where unpacking them would cost more than it saves.
    assert 0 <= sum(by_type.values()) - facts["counted_bytes"] < 1000
    assert facts["counted_bytes"] == summary_of(coded.parent)["counted_bytes"]
    assert facts["size_bytes"] == coded.stat().st_size
    assert "128 codewords" in bitflock("inspect", coded).stdout


def test_each_improvement_and_tuning_bring_the_output_closer(varied, data, images, tmp_path):
    exact = run_in_onnxruntime(varied, images)

    def closeness(*settings):
        result = quantize("codebook", varied, data, tmp_path, "--force", *settings)
        return decibels(run_in_onnxruntime(result, images), exact)

    plain = closeness(UNTUNED, "codebook.error=weights", "codebook.refresh=false")
    by_output = closeness(UNTUNED, "codebook.refresh=false")
    refreshed = closeness(UNTUNED)
    assert plain + 1 < by_output < refreshed - 1
    assert closeness(UNTUNED, "codebook.refresh=false", "codebook.layer_steps=30") > by_output + 5
    assert closeness("train.steps=60") > refreshed + 1


@pytest.mark.parametrize("batch", ["N", 1])
def test_permuting_leaves_the_output_as_it_is(data, images, tmp_path, batch):
    model = save_varied(tmp_path / "varied.onnx", (batch, 3, 16, 16))
    # Short blocks and many codewords nearly keep the model's output.
    others = ["codebook.layers=[*=float,project=d2k1024,expand=d2k1024]", "codebook.refresh=false"]
    arguments = ["codebook", model, "--data", data, *PLAIN, UNTUNED, *others]
    assert "another order" not in bitflock(*arguments, "--out", tmp_path / "run").stderr
    result = tmp_path / "run/model.onnx"
    outputs = [run_in_onnxruntime(file, images, batch=1) for file in (result, model)]
    assert decibels(*outputs) > 25
    before, after = (weights_of(file)["depthwise.bias"] for file in (model, result))
    assert sorted(before) == sorted(after)
    assert list(before) != list(after)


def test_permuting_puts_channels_that_are_alike_into_one_block(data, tmp_path):
    net = Net()
    x = net.node("Relu", net.conv("x", 3, 32, "stem"))
    twins = np.tile(net.random.normal(0, 0.2, (256, 8, 1, 1)), (1, 4, 1, 1))
    twins += net.random.normal(0, 0.002, twins.shape)
    model = net.save(tmp_path / "twins.onnx", net.node("Conv", x, net.constant(twins)))
    closeness = [
        run_stage("codebook", model, data, tmp_path / permute, UNTUNED, permute)["metrics"]["sqnr"]
        for permute in ("codebook.permute=false", "codebook.permute=true")
    ]
    assert closeness[1] > closeness[0] + 5


@pytest.mark.parametrize("kind", ["zero", "three"])
def test_a_layer_with_few_distinct_blocks_is_rebuilt_exactly(data, tmp_path, kind):
    net = Net()
    blocks = net.random.normal(0, 0.1, (3, 9)) * (kind == "three")
    weights = blocks[net.random.integers(0, 3, 32 * 32)].reshape(32, 32, 3, 3)
    x = net.node("Relu", net.conv("x", 3, 32, "stem"))
    few = net.node("Conv", x, net.constant(weights), name="few", pads=[1] * 4)
    x = net.node("Relu", net.conv(net.node("Add", few, x), 32, 64, "other", 1))
    model = net.save(tmp_path / "few.onnx", net.classify(x, 64))
    result = quantize("codebook", model, data, tmp_path, "codebook.layers=[few=k256]")
    assert layers_of(result)["few"]["codewords"] == (3 if kind == "three" else 1)
    rounded = weights.astype(np.float32).astype(np.float16)
    np.testing.assert_array_equal(weights_in_onnxruntime(result, "few"), rounded)


def test_a_pruned_layer_spends_its_codewords_on_what_is_left(data, tmp_path):
    net = Net()
    weights = net.random.normal(0, 0.1, (64, 64, 3, 3)) * (net.random.random((64, 64, 1, 1)) < 0.07)
    x = net.node("Conv", net.conv("x", 3, 64, "stem"), net.constant(weights), name="pruned")
    model = net.save(tmp_path / "pruned.onnx", x)
    result = quantize("codebook", model, data, tmp_path, UNTUNED, "codebook.error=weights")
    assert decibels(weights_in_onnxruntime(result, "pruned"), weights) > 10


@pytest.mark.parametrize("size", ["26kB", "40000", "0.1 MiB"])
def test_a_budget_is_met_and_used(varied, data, tmp_path, size):
    budget = {"26kB": 26000, "40000": 40000, "0.1 MiB": 104858}[size]
    settings = [f"codebook.size={size}", "codebook.layers=[dense=d9k16]", "codebook.iterations=5"]
    result = quantize("codebook", varied, data, tmp_path, *settings)
    assert 0.95 * budget < result.stat().st_size <= budget
    assert layers_of(result)["dense"]["codewords"] == 16


@pytest.mark.parametrize(
    "arguments",
    [
        ["calibrate"],
        ["qat", "train.lr=0.01"],
        ["qat", "quant.batch_norm=live", "quant.per_channel=false"],
        ["qat", "quant.weight_bits=4"],
        ["qat", "quant.target=tidl"],
    ],
    ids=" ".join,
)
def test_int8_keeps_the_size_and_runs_in_integers(coded, data, images, tmp_path, arguments):
    result = quantize(arguments[0], coded, data, tmp_path, *arguments[1:])
    assert inspect(result)["violations"] == []
    assert [x.get("codewords") for x in layers_of(result).values()] == [
        x.get("codewords") for x in layers_of(coded).values()
    ]
    assert result.stat().st_size < 1.4 * coded.stat().st_size
    theirs = run_in_onnxruntime(result, images, tmp_path / "optimized.onnx")
    assert decibels(predict_array(result, images, tmp_path), theirs) > 35
    if "quant.target=tidl" not in arguments:
        assert float_convolutions(tmp_path / "optimized.onnx") == 1  # the ConvTranspose
    again = quantize("qat", result, data, tmp_path / "again")
    assert again.stat().st_size < 1.05 * result.stat().st_size


def test_float_training_keeps_the_codebooks(coded, data, tmp_path):
    result = quantize("train", coded, data, tmp_path, "train.freeze=dense")
    assert result.stat().st_size < 1.02 * coded.stat().st_size
    for name, stays in (("dense", True), ("expand", False)):
        before, after = (weights_in_onnxruntime(file, name) for file in (coded, result))
        assert np.array_equal(before, after) == stays


def test_a_recipe_compares_every_stage_with_the_float_original(varied, data, images, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("stages: [codebook, qat]\ntask: distill\neval.split: train")
    summary = run_stage("run", recipe, data, tmp_path / "run", "--model", varied, *PLAIN)
    outputs = [run_in_onnxruntime(file, images) for file in (tmp_path / "run/model.onnx", varied)]
    assert summary["metrics"]["sqnr"] == pytest.approx(decibels(*outputs), abs=0.3)
    assert "Gather" in operators_in(tmp_path / "run/model.onnx")


def test_a_detector_keeps_most_of_its_accuracy(detector, box_data, tmp_path):
    summary = run_stage("codebook", detector, box_data, tmp_path, "train.steps=100")
    assert summary["metrics"]["ap50"] > 80
    assert summary["size_bytes"] < summary["baseline_size_bytes"] / 5


def test_a_segmenter_keeps_its_accuracy(map_data, tmp_path):
    net = Net(("N", 3, maps.HEIGHT, maps.WIDTH))
    x = net.node("Relu", net.conv(net.node("Relu", net.conv("x", 3, 32, "stem")), 32, 32, "body"))
    fresh = net.save(tmp_path / "fresh.onnx", net.conv(x, 32, 4, "head", 1))
    (tmp_path / "recipe.yaml").write_text("stages: [train: {train.lr: 0.01}, codebook]")
    arguments = ["--model", fresh, *PLAIN, "train.steps=60"]
    summary = run_stage("run", tmp_path / "recipe.yaml", map_data, tmp_path / "run", *arguments)
    before, after = summary["stages"]
    assert after["metrics"]["miou"] > before["metrics"]["miou"] - 5 > 50
    assert after["size_bytes"] < before["size_bytes"] / 3


def test_a_signal_while_it_clusters_loses_no_finished_layer(varied, data, tmp_path):
    command = ["codebook", varied, "--data", data, "train.steps=2", "checkpoint.steps=1", "--out"]
    fault = file_fault("*.ckpt.partial", "raise", signal.SIGTERM, nth=5)
    with Running(*command, tmp_path / "broken", fault=fault) as run:
        assert run.finish() == 128 + signal.SIGTERM
    bitflock("resume", tmp_path / "broken")
    bitflock(*command, tmp_path / "whole")
    assert results_in(tmp_path / "broken") == results_in(tmp_path / "whole")


def test_tuning_that_does_harm_is_dropped(varied, data, tmp_path):
    untuned = quantize("codebook", varied, data, tmp_path / "untuned", UNTUNED)
    command = ["codebook", varied, "--data", data, "--out", tmp_path / "run", *PLAIN]
    assert "did harm" in bitflock(*command, "train.steps=3", "train.lr=1").stderr
    assert (tmp_path / "run/model.onnx").read_bytes() == untuned.read_bytes()


def test_the_run_says_which_layers_stay(model, data, tmp_path):
    notes = bitflock("codebook", model, "--data", data, "--out", tmp_path, UNTUNED).stderr
    assert "would not shrink, and stay in float: 'fc'" in notes
    assert "are small, and stay in float: 'stem.conv'" in notes


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("codebook.size=1kB", "needs at least"),
        ("codebook.size=1.5 bits", "must be a size such as"),
        ("codebook.size=-1", "must be a size such as"),
        ("codebook.layers=[dense=d7]", "'dense' have 288 weights, which blocks of 7 do not divide"),
        ("codebook.layers=[dense=k0]", "k from 1 to 4096"),
        ("codebook.layers=[dense=256]", "=d8k128"),
        ("codebook.layers=[none=float]", "'none' matches no weight or layer"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_first(varied, data, tmp_path, setting, message):
    assert message in error_of("codebook", varied, "--data", data, "--out", tmp_path / "r", setting)
    assert not (tmp_path / "r").exists()


def test_a_quantized_model_is_refused_and_only_codebook_may_skip_training(model, data, tmp_path):
    quantized = quantize("calibrate", model, data, tmp_path)
    arguments = ["--data", data, "--out", tmp_path / "r"]
    assert "give the float model" in error_of("codebook", quantized, *arguments)
    assert "at least 1" in error_of("qat", model, *arguments, UNTUNED)
