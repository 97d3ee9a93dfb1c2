"""Each target's files, against its vendor's rules as read straight from the file."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from runtimes import compile_in_openvino

from support import (
    ROOT,
    Net,
    bitflock,
    decibels,
    error_of,
    inspect,
    operators_in,
    predict_array,
    quantize,
    run_in_onnxruntime,
    summary_of,
    weights_of,
)

TARGETS = ["onnxruntime", "openvino", "tensorrt", "tidl", "litert"]


class File:
    def __init__(self, path):
        self.nodes = list(onnx.load(path).graph.node)
        self.values = weights_of(path)
        self.makers = {output: node for node in self.nodes for output in node.output}

    def all(self, *ops):
        return [node for node in self.nodes if node.op_type in ops]

    def readers(self, node):
        return [other for other in self.nodes if node.output[0] in other.input]

    def dequantized(self, tensor):
        return tensor in self.makers and self.makers[tensor].op_type == "DequantizeLinear"

    def scale(self, tensor):
        return self.values[self.makers[tensor].input[1]]

    def zero_points(self):
        return [self.values[n.input[2]] for n in self.all("DequantizeLinear") if len(n.input) > 2]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("command", ["calibrate", "qat"])
def test_a_file_keeps_its_rules_and_its_reported_quality(
    target, command, branching, data, images, tmp_path
):
    quantized = quantize(
        command, branching, data, tmp_path, f"quant.target={target}", "eval.split=train"
    )
    facts = inspect(quantized)
    assert (facts["target"], facts["violations"]) == (target, [])
    theirs = decibels(run_in_onnxruntime(quantized, images), run_in_onnxruntime(branching, images))
    assert theirs > 22
    assert summary_of(quantized.parent)["metrics"]["sqnr"] == pytest.approx(theirs, abs=0.05)
    before, after = onnx.load(branching).graph, onnx.load(quantized).graph
    assert (after.input, after.output) == (before.input, before.output)


def test_tensorrt_gets_symmetric_inputs_shortcuts_and_shared_scales(branching, data, tmp_path):
    file = File(quantize("qat", branching, data, tmp_path, "quant.target=tensorrt"))
    assert all(zero.dtype == np.int8 and not zero.any() for zero in file.zero_points())
    for layer in file.all("Conv", "ConvTranspose"):
        assert file.dequantized(layer.input[0])
        assert file.dequantized(layer.input[1])
        assert file.values[layer.input[2]].dtype == np.float32
        quantized = [node.op_type for node in file.readers(layer)] == ["QuantizeLinear"]
        assert quantized == (layer.name == "shortcut")
    (add,) = file.all("Add")
    assert list(map(file.dequantized, add.input)) == [True, False]
    for node in file.all("Concat", "MaxPool"):
        (result,) = file.readers(node)
        assert {float(file.scale(name)) for name in [*node.input, result.output[0]]} == {
            float(file.scale(node.input[0]))
        }


@pytest.mark.parametrize("per_channel", [True, False])
def test_tidl_gets_powers_of_two_after_every_layer(per_channel, branching, data, tmp_path):
    settings = ["quant.target=tidl", f"quant.per_channel={per_channel}", "train.lr=0.01"]
    quantized = quantize("qat", branching, data, tmp_path, *settings)
    bitflock("qat", quantized, "--data", data, "--out", tmp_path / "again", "train.steps=3")
    for file in (File(quantized), File(tmp_path / "again/model.onnx")):
        assert not any(zero.any() for zero in file.zero_points())
        for node in file.all("QuantizeLinear", "DequantizeLinear"):
            assert np.all(np.frexp(file.values[node.input[1]])[0] == 0.5)
        for node in file.all("Conv", "ConvTranspose", "Add", "Mul", "Concat", "MaxPool", "Relu"):
            assert [other.op_type for other in file.readers(node)] in (["QuantizeLinear"], ["Relu"])
        for layer in file.all("Conv", "ConvTranspose"):
            assert (file.scale(layer.input[1]).size > 1) == (per_channel and layer.name != "up")
            assert abs(file.values[file.makers[layer.input[2]].input[0]]).max() < 2**15


def test_older_tidl_gets_a_float_model_with_clips(model, data, images, tmp_path):
    run = quantize("calibrate", model, data, tmp_path, "quant.target=tidl").parent
    options = json.loads((run / "model.tidl.json").read_text())
    assert options["advanced_options:prequantized_model"] == 1
    lines = set((run / "model.clip.txt").read_text().splitlines())
    assert {
        "quantizationStyle = 3",
        "foldPreBnConv2D = 0",
        'inputNetFile = "model.clip.onnx"',
    } <= lines
    clipped = run / "model.clip.onnx"
    onnx.checker.check_model(clipped, full_check=True)
    assert onnx.load(clipped).opset_import[0].version == 11
    assert not {"QuantizeLinear", "DequantizeLinear", "Relu"} & set(operators_in(clipped))
    assert operators_in(clipped).count("Clip") == operators_in(run / "model.onnx").count(
        "QuantizeLinear"
    )
    assert decibels(run_in_onnxruntime(clipped, images), run_in_onnxruntime(model, images)) > 25
    quantize("calibrate", model, data, tmp_path, "--force")
    assert [path.name for path in run.glob("model*")] == ["model.onnx"]


def test_tidl_constrains_a_far_outlier_among_weights_of_one_scale(data, tmp_path):
    net = Net()
    weights = np.full((4, 3, 3, 3), 0.25)
    weights[0, 0, 0, 0] = 100
    model = net.save(tmp_path / "float.onnx", net.node("Conv", "x", net.constant(weights, "w")))
    for constrain, largest in (("true", 3.75), ("false", 100)):
        settings = [
            "quant.target=tidl",
            "quant.per_channel=false",
            f"quant.constrain_weights={constrain}",
            "quant.guard=false",
        ]
        values = weights_of(quantize("calibrate", model, data, tmp_path / constrain, *settings))
        assert values["w_q"].max() * values["w_s"] == largest


@pytest.mark.parametrize(
    ("made_for", "checked_for", "expected"),
    [
        (
            ["quant.target=onnxruntime"],
            "tensorrt",
            ["unsigned", "zero point", "bias is not float", "share one scale", "could fuse"],
        ),
        (
            ["quant.target=onnxruntime"],
            "tidl",
            ["power of two", "zero point", "must be quantized", "ConvTranspose"],
        ),
        (["quant.target=tensorrt"], "onnxruntime", ["must be quantized", "saturate"]),
        (["quant.avoid_saturation=false"], "openvino", ["saturate"]),
        (["quant.weight_bits=4"], "tensorrt", ["4 bits"]),
        (["quant.target=tidl", "quant.layers=[first=float]"], "tidl", ["is float"]),
    ],
)
def test_inspect_lists_what_another_target_forbids(
    made_for, checked_for, expected, branching, data, tmp_path
):
    quantized = quantize("calibrate", branching, data, tmp_path, *made_for)
    listed = bitflock("inspect", quantized, f"quant.target={checked_for}").stdout.split(
        "violations:"
    )[1]
    assert [rule for rule in expected if rule not in listed] == []


def test_inspect_finds_a_scale_of_zero_and_a_model_without_quantizers(model, data, tmp_path):
    broken = onnx.load(quantize("calibrate", model, data, tmp_path, "quant.target=tensorrt"))
    (scale,) = (w for w in broken.graph.initializer if w.name == "block.conv.weight_s")
    scale.raw_data = bytes(len(scale.raw_data))
    onnx.save(broken, tmp_path / "broken.onnx")
    assert "positive" in inspect(tmp_path / "broken.onnx")["violations"][0]["rule"]
    assert len(inspect(model, "quant.target=tidl")["violations"]) == 1


@pytest.mark.parametrize(
    "settings",
    [
        ["quant.target=openvino"],
        ["quant.target=onnxruntime"],
        ["quant.target=openvino", "quant.weight_bits=4"],
    ],
)
def test_openvino_runs_the_convolutions_in_integers(settings, model, data, images, tmp_path):
    pytest.importorskip("openvino")
    quantized = quantize("calibrate", model, data, tmp_path, *settings)
    compiled = compile_in_openvino(quantized)
    assert decibels(compiled(images)[0], predict_array(quantized, images, tmp_path)) > 35
    steps = [step.get_rt_info() for step in compiled.get_runtime_model().get_ordered_ops()]
    convolutions = [step for step in steps if step["layerType"].astype(str) == "Convolution"]
    assert [step["runtimePrecision"].astype(str) in ("u8", "i8") for step in convolutions] == [
        True
    ] * 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["quant.target=tensorrt", "quant.weight_bits=4"], "no fewer than 8 bits"),
        (["quant.target=tensorrt", "quant.layers=[stem=a16]"], "no 16-bit"),
        (["quant.activation_bits=12"], "2 to 8 or 16"),
        (["quant.layers=[stem=w9]"], "2 to 8 bits"),
        (["quant.layers=[stem]"], "=float"),
        (["quant.layers=[steam=float]"], "'steam' matches no"),
        (["quant.max_drop=1", "task=distill"], "needs a metric"),
    ],
)
def test_what_cannot_be_made_is_refused_at_once(settings, expected, model, data, tmp_path):
    assert expected in error_of("qat", model, "--data", data, "--out", tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("opset", "bits"), [(17, 8), (17, 16), (19, 8), (20, 8), (22, 16)])
def test_the_onnxruntime_of_tis_tools_runs_the_files(opset, bits, data, images, tmp_path):
    packages = ROOT / ".venv/tidl"
    if not packages.exists():
        pytest.skip("ONNX Runtime 1.15 is not installed")
    net = Net(opset=opset)
    x = net.node("Relu", net.conv("x", 3, 8, "stem"))
    for form in ("none", "tanh") if opset >= 20 else ():
        x = net.node("Gelu", net.conv(x, 8, 8, form), approximate=form)
    model = net.save(tmp_path / "float.onnx", net.conv(x, 8, 4, "last"))
    words = ["quant.target=tidl", f"quant.activation_bits={bits}", "task=distill"]
    file = quantize("calibrate", model, data, tmp_path, *words)
    assert inspect(file)["violations"] == []
    assert (
        inspect(model, "quant.target=tidl")["violations"][0]["rule"] == "its opset is above 18"
    ) == (opset > 18)
    np.save(tmp_path / "x.npy", images)
    script = """import sys, numpy, onnxruntime
assert onnxruntime.__version__.startswith("1.15")
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.save("y.npy", session.run(None, {"x": numpy.load("x.npy")})[0])"""
    for written, least in ((file, 45), (file.with_suffix(".clip.onnx"), 25)):
        environment = {"PYTHONPATH": str(packages)}
        subprocess.run(
            [sys.executable, "-c", script, written], cwd=tmp_path, env=environment, check=True
        )
        assert decibels(np.load(tmp_path / "y.npy"), predict_array(file, images, tmp_path)) > least
