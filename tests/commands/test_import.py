"""What exporters and other quantizers put into files."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from support import (
    PLAIN,
    Net,
    bitflock,
    decibels,
    error_of,
    evaluate,
    inspect,
    operators_in,
    outputs_in_onnxruntime,
    port,
    predict_array,
    predict_arrays,
    quantize,
    run_in_onnxruntime,
    run_stage,
    weights_of,
)

# Each of these takes a model apart in its own way.
EVERYTHING = [
    "quant.equalize=true",
    "quant.correct_bias=true",
    "quant.rounding=learned",
    "quant.rounding_steps=3",
]


def assert_works_throughout(model, data, feeds, folder, *settings):
    expected = outputs_in_onnxruntime(model, feeds)
    for ours, theirs in zip(predict_arrays(model, feeds, folder), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-3, strict=True)
    quantized = quantize("qat", model, data, folder, *EVERYTHING, *settings)
    before, after = onnx.load(model).graph, onnx.load(quantized).graph
    assert (after.input, after.output) == (before.input, before.output)
    assert decibels(outputs_in_onnxruntime(quantized, feeds)[0].astype(float), expected[0]) > 25
    assert inspect(model, "--data", data, *PLAIN, *settings)["damage"]
    return quantized


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_half_precision(keep_io_types, model, data, images, tmp_path):
    half = convert_float_to_float16(onnx.load(model), keep_io_types=keep_io_types)
    casts = [node for node in half.graph.node if node.input[0] == "x"]
    nodes = casts + [
        node for node in half.graph.node if node not in casts
    ]  # the tool leaves them unsorted
    half.graph.ClearField("node")
    half.graph.node.extend(nodes)
    onnx.save(half, tmp_path / "half.onnx")
    feeds = {"x": images.astype(np.float32 if keep_io_types else np.float16)}
    quantized = assert_works_throughout(tmp_path / "half.onnx", data, feeds, tmp_path)
    assert "top1" in evaluate(quantized, data)


def test_bytes_with_channels_last(data, images, tmp_path):
    net = Net(("N", 16, 16, 3), metadata={})
    pixels = net.node("Div", net.node("Cast", "x", to=TensorProto.FLOAT), net.constant(255))
    tensor = net.node(
        "Relu", net.conv(net.node("Transpose", pixels, perm=[0, 3, 1, 2]), 3, 8, "stem")
    )
    loaded = onnx.load(net.save(tmp_path / "model.onnx", net.classify(tensor, 8)))
    loaded.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    onnx.save(loaded, tmp_path / "model.onnx")
    run_stage("calibrate", tmp_path / "model.onnx", data, tmp_path / "run")
    feed = (images * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)
    exact = run_in_onnxruntime(tmp_path / "model.onnx", feed)
    assert decibels(run_in_onnxruntime(tmp_path / "run/model.onnx", feed), exact) > 30


def test_paddles_constants_biases_and_scale_factor(data, images, tmp_path):
    net = Net(opset=11)
    tensor = "x"
    for channels in (3, 8):
        weights = onnx.numpy_helper.from_array(
            net.random.normal(0, 0.2, (8, channels, 3, 3)).astype(np.float32)
        )
        bias = net.node("Reshape", net.constant(net.random.random(8)), net.integers(1, 8, 1, 1))
        tensor = net.node(
            "Relu",
            net.node("Add", net.node("Conv", tensor, net.node("Constant", value=weights)), bias),
        )
    boxes = net.node("Div", net.classify(tensor, 8, 2), "scale_factor")
    model = net.save(tmp_path / "float.onnx", boxes, inputs=[port("scale_factor", ("N", 2))])
    feeds = {"x": images, "scale_factor": np.full((len(images), 2), 0.5, np.float32)}
    quantized = assert_works_throughout(model, data, feeds, tmp_path, "task=distill")
    assert "Add" not in operators_in(quantized)


@pytest.mark.parametrize("shape", [("N", 3, 16, 16), (1, 3, 16, 16), (4, 3, 16, 16), (3, 16, 16)])
def test_outputs_and_inputs_without_a_batch_axis(shape, data, images, tmp_path):
    net = Net(shape)
    batch = "x" if len(shape) == 4 else net.node("Unsqueeze", "x", net.integers(0))
    features = net.conv(net.node("Relu", net.conv(batch, 3, 8, "stem")), 8, 4, "middle")
    rows = net.node(
        "Reshape", net.node("Transpose", features, perm=[2, 3, 0, 1]), net.integers(-1, 4)
    )
    boxes = net.node("MatMul", rows, net.constant(net.random.normal(size=(4, 2))))
    mean = net.node("ReduceMean", features, keepdims=0)
    priors = net.node("Identity", net.constant(np.ones((2, 5))))
    model = net.save(
        tmp_path / "float.onnx", boxes, ("rows", 2), outputs=[port(mean, ()), port(priors, (2, 5))]
    )
    feed = images[0] if len(shape) == 3 else images[: 1 if shape[0] == 1 else 4]
    assert_works_throughout(model, data, {"x": feed}, tmp_path)


def detector(net):
    features = net.node("Relu", net.conv("x", 3, 8, "stem", stride=4))
    boxes = net.node("Reshape", net.conv(features, 8, 4, "box"), net.integers(0, 16, 4))
    scores = net.node("Reshape", net.conv(features, 8, 2, "score"), net.integers(0, 2, 16))
    return boxes, net.node("Sigmoid", scores)


def test_a_tail_that_picks_boxes_is_carried_through(data, images, tmp_path):
    net = Net((1, 3, 16, 16), opset=11)
    boxes, scores = detector(net)
    limits = net.integers(5), net.constant([0.5]), net.constant([0.3])
    picked = net.node("NonMaxSuppression", boxes, scores, *limits, name="nms")
    net.nodes.append(helper.make_node("TopK", [scores, net.integers(3)], ["best", "places"]))
    outputs = [
        port(picked, ("count", 3), TensorProto.INT64),
        port("places", (1, 2, 3), TensorProto.INT64),
    ]
    model = net.save(tmp_path / "float.onnx", "best", outputs=outputs)
    quantized = assert_works_throughout(model, data, {"x": images[:1]}, tmp_path)
    assert operators_in(quantized)[-2:] == ["NonMaxSuppression", "TopK"]
    bitflock("predict", quantized, data / "val/red", "--out", tmp_path / "predicted")
    assert {np.load(path).shape[1:] for path in (tmp_path / "predicted").glob("*nms*")} == {(3,)}


def test_a_tail_may_hold_operators_that_only_the_runtime_knows(data, tmp_path):
    net = Net()
    attributes = {"domain": "TRT", "plugin_version": "1", "names": ["a", "b"], "iou_threshold": 0.5}
    picked = net.node("EfficientNMS_TRT", *detector(net), **attributes)
    loaded = onnx.load(net.save(tmp_path / "float.onnx", net.node("Hardmax", picked), ("N", 4)))
    loaded.opset_import.append(helper.make_opsetid("TRT", 1))
    onnx.save(loaded, tmp_path / "float.onnx")
    quantized = onnx.load(
        quantize("qat", tmp_path / "float.onnx", data, tmp_path, "quant.target=tensorrt")
    )
    assert quantized.graph.node[-2:] == loaded.graph.node[-2:]
    assert quantized.opset_import[1] == loaded.opset_import[1]
    message = error_of(
        "predict", tmp_path / "run/model.onnx", data / "val/red", "--out", tmp_path / "out"
    )
    assert "EfficientNMS_TRT" in message


def test_a_classifier_may_end_in_argmax(model, data, tmp_path):
    loaded = onnx.load(model)
    loaded.graph.node.append(helper.make_node("ArgMax", ["fc_out"], ["class"], axis=1, keepdims=0))
    loaded.graph.output[0].CopyFrom(port("class", ("N",), TensorProto.INT64))
    onnx.save(loaded, tmp_path / "argmax.onnx")
    assert evaluate(tmp_path / "argmax.onnx", data) == evaluate(model, data)


def test_a_transformer_keeps_its_residuals_float_and_multiplies_in_integers(data, images, tmp_path):
    net = Net(opset=20)

    def linear(tensor, inputs, outputs):
        weights = net.constant(net.random.normal(0, inputs**-0.5, (inputs, outputs)))
        return net.node(
            "Add",
            net.constant(net.random.normal(0, 0.1, outputs)),
            net.node("MatMul", tensor, weights),
        )

    def norm(tensor):
        return net.node(
            "LayerNormalization",
            tensor,
            net.constant(net.random.uniform(0.2, 3, 8)),
            net.constant(np.zeros(8)),
        )

    patches = net.node("Reshape", net.conv("x", 3, 8, "patches", stride=4), net.integers(0, 8, 16))
    stream = net.node(
        "Add",
        net.node("Transpose", patches, perm=[0, 2, 1]),
        net.constant(net.random.random((1, 16, 8))),
    )
    normed = norm(stream)
    keys = net.node("Transpose", linear(normed, 8, 2), perm=[0, 2, 1])
    weights = net.node("Softmax", net.node("MatMul", linear(normed, 8, 2), keys))
    stream = net.node(
        "Add", stream, net.node("MatMul", weights, linear(normed, 8, 8)), name="first"
    )
    stream = net.node(
        "Add", stream, linear(net.node("Gelu", linear(norm(stream), 8, 16)), 16, 8), name="second"
    )
    model = net.save(tmp_path / "float.onnx", linear(norm(stream), 8, 3))
    quantized = assert_works_throughout(model, data, {"x": images}, tmp_path)
    assert not {"first_out_q", "second_out_q"} & {
        node.output[0] for node in onnx.load(quantized).graph.node
    }
    theirs = run_in_onnxruntime(quantized, images, tmp_path / "optimized.onnx")
    assert decibels(predict_array(quantized, images, tmp_path), theirs) > 45
    optimized = operators_in(tmp_path / "optimized.onnx")
    assert optimized.count("MatMulIntegerToFloat") + optimized.count("QGemm") == 6


class Batches(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.left = [{"x": images}]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.mark.parametrize(
    ("activations", "weights", "options"),
    [
        ("QUInt8", "QInt8", {}),
        (
            "QInt8",
            "QInt8",
            {"ActivationSymmetric": True, "AddQDQPairToWeight": True, "QuantizeBias": False},
        ),
        ("QUInt8", "QUInt8", {}),
        ("QUInt16", "QInt4", {"UseQDQContribOps": True}),
    ],
)
def test_another_tools_file_is_scored_and_fine_tuned(
    activations, weights, options, model, data, images, tmp_path
):
    foreign, kinds = tmp_path / "foreign.onnx", quantization.QuantType
    quantization.quantize_static(
        model,
        foreign,
        Batches(images),
        per_channel=weights != "QUInt8",
        reduce_range=weights == "QInt8",
        activation_type=kinds[activations],
        weight_type=kinds[weights],
        extra_options=options,
    )
    exact, settings = (
        run_in_onnxruntime(model, images),
        [f"train.teacher={model}", "eval.split=train"],
    )
    before = decibels(run_in_onnxruntime(foreign, images), exact)
    assert evaluate(foreign, data, *PLAIN, *settings)["sqnr"] == pytest.approx(before, abs=0.3)
    untouched = quantize("qat", foreign, data, tmp_path / "untouched", "train.lr=0")
    assert decibels(run_in_onnxruntime(untouched, images), exact) == pytest.approx(before, abs=0.3)
    tuned = quantize(
        "qat", foreign, data, tmp_path / "tuned", *settings, "train.steps=60", "data.augment=[]"
    )
    assert decibels(run_in_onnxruntime(tuned, images), exact) > before
    # The tool has dropped each Relu, which the file's own float form must not lose.
    assert (
        run_stage("qat", foreign, data, tmp_path / "alone", *PLAIN, "train.steps=2")["baseline"][
            "sqnr"
        ]
        > 25
    )


def test_pytorchs_quantized_linear_weights_train(data, images, tmp_path):
    net = Net()

    def rounded(tensor, scale, **axis):
        pair = net.constant(scale), net.constant(np.zeros_like(scale), dtype=np.int8)
        codes = net.node(
            "Cast", net.node("QuantizeLinear", tensor, *pair, **axis), to=TensorProto.INT8
        )
        return net.node("DequantizeLinear", codes, *pair, **axis)

    weights = rounded(
        net.constant(net.random.normal(0, 0.2, (5, 16)), "w"), np.full(5, 0.01), axis=0
    )
    model = net.save(
        tmp_path / "float.onnx",
        net.node("MatMul", rounded("x", 0.01), net.node("Transpose", weights)),
    )
    same, moved = (
        quantize("qat", model, data, tmp_path / rate, f"train.lr={rate}") for rate in ("0", "0.05")
    )
    np.testing.assert_allclose(
        run_in_onnxruntime(same, images), run_in_onnxruntime(model, images), atol=1e-5
    )
    assert not np.array_equal(weights_of(same)["w_t_q"], weights_of(moved)["w_t_q"])
