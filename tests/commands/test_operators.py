"""ONNX's own node tests, for each operator that docs/models.md lists."""

import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

from support import (
    ROOT,
    Net,
    decibels,
    error_of,
    operators_in,
    predict_array,
    predict_arrays,
    quantize,
    run_in_onnxruntime,
    run_stage,
)

LISTED = re.findall(
    r"`(\w+)`", (ROOT / "docs/models.md").read_text().split("## Operators")[1].split("\n\n")[1]
)
TYPES = [np.float32, np.float64, np.int64, np.int32, np.int16, np.int8, np.uint8, np.bool_]
OUTPUTS = {"LayerNormalization": 1}  # where it gives only the first
# The limits that the same page states.
LEFT_OUT = re.compile(
    r"training|dropout.*_mask|_empty|tf_crop|downsample_scales_.*_align_corners|scatter.*mean"
    r"|attention.*(past|qk_matmul|nonpad|padded|window)|roialign_mode_max|unpool.*with_output_shape"
    r"|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
# ONNX has no case of these alone between tensors.
TESTED_BELOW = {"Constant", "GlobalLpPool"} | {op for op in LISTED if "Sequence" in op}
TESTED_BELOW.remove("ReverseSequence")


def arrays_of(case):
    def array(value):
        return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value

    return [list(map(array, values)) for values in case.data_sets[0]]


def fits(case):
    nodes = case.model.graph.node
    if len(nodes) != 1 or nodes[0].op_type not in LISTED or LEFT_OUT.search(case.name):
        return False
    inputs, outputs = arrays_of(case)
    arrays = [*inputs, *outputs]
    usual = all(isinstance(a, np.ndarray | np.generic) and a.dtype in TYPES for a in arrays)
    return usual and len(inputs) > 0 and inputs[0].size > 0


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if fits(case)]


def joined(cases):
    """One model that runs the cases side by side, since a start takes longer than they do."""
    nodes, inputs, outputs, constants, feeds = [], [], [], [], {}
    for case in cases:
        graph = onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}_")
        (first, *others), _ = arrays_of(case)
        nodes += graph.node
        inputs.append(graph.input[0])
        outputs += graph.output[: OUTPUTS.get(graph.node[0].op_type)]
        feeds[graph.input[0].name] = first
        for port, value in zip(graph.input[1:], others, strict=True):
            constants.append(onnx.numpy_helper.from_array(np.asarray(value), port.name))
    graph = onnx.helper.make_graph(nodes, "cases", inputs, outputs, constants)
    opset = onnx.helper.make_opsetid("", max(7, cases[0].model.opset_import[0].version))
    return onnx.helper.make_model(graph, opset_imports=[opset]), feeds


@pytest.mark.parametrize("op", sorted(set(LISTED) - TESTED_BELOW))
def test_node_cases(op, cases, each_device, tmp_path):
    own = [case for case in cases if case.model.graph.node[0].op_type == op]
    assert own
    for opset in {case.model.opset_import[0].version for case in own}:
        group = [case for case in own if case.model.opset_import[0].version == opset]
        model, feeds = joined(group)
        onnx.save(model, tmp_path / "model.onnx")
        actual = iter(predict_arrays(tmp_path / "model.onnx", feeds, tmp_path))
        for case in group:
            for expected in arrays_of(case)[1][: OUTPUTS.get(op)]:
                np.testing.assert_allclose(
                    next(actual), expected, case.rtol, 1e-5, err_msg=case.name, strict=True
                )


def test_loops_branches_and_sequences_survive_quantization(data, images, each_device, tmp_path):
    net = Net()
    features = net.node("Relu", net.conv("x", 3, 4, "stem"))
    script = f"""body (int64 i, bool go, seq(float) items) => (bool more, seq(float) longer) {{
        more = Identity(go)
        one = Constant<value = int64 {{1}}>()
        second = Equal(i, one)
        item = If(second) <
            then_branch = yes () => (float[] a) {{ a = ReduceMax<axes = [1]>({features}) }},
            else_branch = no () => (float[] b) {{ b = Neg({features}) }}>
        longer = SequenceInsert(items, item)
    }}"""
    rounds, go = net.constant(3, dtype=np.int64), net.constant(True, dtype=bool)
    body = onnx.parser.parse_graph(script.replace("(float)", "(float[])"))
    items = net.node("Loop", rounds, go, net.node("SequenceEmpty"), body=body)
    rows = net.node("SplitToSequence", net.node("ConcatFromSequence", items, axis=1), axis=1)
    last = net.node("SequenceAt", rows, net.constant(-1, dtype=np.int64))
    both = net.node("SequenceConstruct", last, net.conv(features, 4, 2, "side"))
    tensor = net.conv(net.node("ConcatFromSequence", both, axis=1), 3, 2, "head")
    model = net.save(tmp_path / "float.onnx", tensor, ("N", 2, 16, 16))
    expected = run_in_onnxruntime(model, images)
    np.testing.assert_allclose(predict_array(model, images, tmp_path), expected, atol=1e-4)
    quantized = quantize("qat", model, data, tmp_path)
    assert decibels(run_in_onnxruntime(quantized, images), expected) > 30


@pytest.mark.parametrize(
    "opset", [9, 10, 11, 12, 13, 17, 20, 21, onnx.defs.onnx_opset_version() - 2]
)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsampling_and_splitting_of_every_opset(opset, mode, data, images, tmp_path):
    net = Net(opset=opset)
    tensor, scales = net.conv("x", 3, 4, "stem"), net.constant([1, 1, 1.5, 2])
    inputs = [tensor, scales] if opset < 11 else [tensor, net.constant([]), scales]
    larger = net.node("Upsample" if opset < 10 else "Resize", *inputs, mode=mode)
    count = {"num_outputs": 2} if opset >= 18 else {}
    net.nodes.append(onnx.helper.make_node("Split", [larger], ["a", "b"], axis=1, **count))
    tensor = net.conv(net.conv(net.node("Mul", "a", "b"), 2, 4, "middle"), 4, 2, "head")
    model = net.save(tmp_path / "float.onnx", tensor, ("N", 2, 24, 32))
    expected = run_in_onnxruntime(model, images)
    np.testing.assert_allclose(predict_array(model, images, tmp_path), expected, atol=1e-4)
    quantized = quantize("calibrate", model, data, tmp_path, "quant.weight_bits=4")
    assert decibels(run_in_onnxruntime(quantized, images), expected) > 15


def test_old_spellings_mean_the_same_before_and_after_a_stage(data, tmp_path):
    net = Net(opset=9)
    tensor = net.node("Pad", net.conv("x", 3, 4, "conv"), pads=[0, 0, 1, 2, 0, 0, 0, 1], value=0.5)
    tensor = net.node("Slice", net.node("Clip", tensor, max=1.0), starts=[1], ends=[-1], axes=[2])
    tensor = net.node("Softmax", net.node("Dropout", tensor, ratio=0.3), axis=2)
    tensor = net.node("Unsqueeze", net.node("ReduceMean", tensor, axes=[3]), axes=[1])
    model = net.save(tmp_path / "old.onnx", net.node("Squeeze", tensor, axes=[1, 4]))
    images = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype(np.float32)
    expected = run_in_onnxruntime(model, images)
    np.testing.assert_allclose(predict_array(model, images, tmp_path), expected, rtol=1e-4)

    run_stage("train", model, data, tmp_path / "run", "train.steps=1", "train.lr=0", "task=distill")
    onnx.checker.check_model(tmp_path / "run/model.onnx", full_check=True)
    np.testing.assert_allclose(
        run_in_onnxruntime(tmp_path / "run/model.onnx", images), expected, rtol=1e-4
    )


def assert_like_onnxruntime(model, images, folder):
    expected = run_in_onnxruntime(model, images)
    np.testing.assert_allclose(predict_array(model, images, folder), expected, atol=1e-4)
    return expected


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, {"clip": 0.7}),
        ("LSTM", 4, {"input_forget": 1}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {}),
        ("RNN", 1, {"activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.3]}),
    ],
)
def test_recurrent_layers_both_ways_with_lengths(op, gates, attributes, tmp_path):
    net = Net(shape=(3, 5, 4))
    weights = [net.constant(net.random.normal(0, 0.5, (2, gates * 6, n))) for n in (4, 6)]
    biases = net.constant(net.random.normal(0, 0.5, (2, gates * 12)))
    steps = net.node("Transpose", "x", perm=[1, 0, 2])
    lengths = net.constant([5, 2, 4], dtype=np.int32)
    attributes |= {"hidden_size": 6, "direction": "bidirectional"}
    states = net.node(op, steps, *weights, biases, lengths, **attributes)
    model = net.save(tmp_path / "model.onnx", net.node("Transpose", states, perm=[2, 0, 1, 3]))
    assert_like_onnxruntime(model, net.random.normal(size=(3, 5, 4)).astype(np.float32), tmp_path)


def test_unpooling_and_deformable_layers_quantize(data, images, each_device, tmp_path):
    net = Net(opset=19)
    stem = net.node("Relu", net.conv("x", 3, 4, "stem"))
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    net.nodes.append(onnx.helper.make_node("MaxPool", [stem], ["pooled", "places"], **window))
    offsets = net.conv("pooled", 4, 36, "offsets", gain=0.5)
    filters = net.constant(net.random.normal(0, 0.3, (4, 2, 3, 3)))
    layout = {"pads": [1] * 4, "group": 2, "offset_group": 2}
    bent = net.node("DeformConv", "pooled", filters, offsets, **layout)
    spread = net.node("MaxUnpool", bent, "places", **window)
    output = net.node("GlobalLpPool", net.conv(spread, 4, 2, "head"))
    model = net.save(tmp_path / "float.onnx", output, ("N", 2, 1, 1))
    expected = assert_like_onnxruntime(model, images, tmp_path)
    quantized = quantize("qat", model, data, tmp_path, "task=distill")
    assert decibels(run_in_onnxruntime(quantized, images), expected) > 25


FUNCTIONS = """<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
model (float[N,3,16,16] x) => (float[N,3,16,16] y) {
    once = own.Twice<slope = 0.5>(x)
    y = own.Leak(once)
}
<domain: "own", opset_import: ["" : 18]>
Leak <slope: float = 0.25> (x) => (y) {
    inner = Neg(x)
    y = LeakyRelu<alpha: float = @slope>(inner)
}
<domain: "own", opset_import: ["" : 18, "own" : 1]>
Twice <slope> (x) => (y) {
    inner = own.Leak<slope: float = @slope>(x)
    y = own.Leak(inner)
}"""


def test_functions_nest_and_take_attributes(images, tmp_path):
    onnx.save(onnx.parser.parse_model(FUNCTIONS), tmp_path / "model.onnx")
    assert_like_onnxruntime(tmp_path / "model.onnx", images, tmp_path)


@pytest.mark.parametrize(
    ("body", "cause"), [("y = own.F0(x)", "deeper than"), ("y = Neg(x)", "250000 nodes")]
)
def test_functions_without_end_are_refused(body, cause, tmp_path):
    head = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    text = '<ir_version: 10, opset_import: ["" : 18, "own" : 1]>'
    text += (
        f"model (float[2] x) => (float[2] y) {{ y = own.F40(x) }} {head} F0 (x) => (y) {{{body}}}"
    )
    for i in range(40):
        text += f"{head} F{i + 1} (x) => (y) {{ a = own.F{i}(x) y = own.F{i}(a) }}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert cause in error_of("inspect", tmp_path / "model.onnx")


def test_a_file_that_onnxruntime_has_optimized(data, images, tmp_path):
    net = Net(shape=(1, 3, 16, 16))
    x = net.node("LeakyRelu", net.conv("x", 3, 8, "stem"), alpha=0.2)
    x = net.node("Clip", net.conv(x, 8, 8, "clipped"), net.constant(0), net.constant(1))
    x = net.conv(x, 8, 8, "gated", stride=2)
    x = net.node("Reshape", net.node("Mul", x, net.node("Sigmoid", x)), net.integers(1, 8, 64))
    scores = net.node("MatMul", x, net.node("Transpose", x, perm=[0, 2, 1]))
    mixed = net.node("MatMul", net.node("Softmax", net.node("Mul", scores, net.constant(0.1))), x)
    gains = [net.constant(net.random.uniform(0.5, 1, 64)) for _ in range(2)]
    x = net.node("LayerNormalization", net.node("Add", x, mixed), *gains)
    gate = net.node(
        "Add", net.node("Erf", net.node("Div", x, net.constant(2**0.5))), net.constant(1)
    )
    x = net.node("Flatten", net.node("Mul", net.node("Mul", x, gate), net.constant(0.5)))
    x = net.node("Tanh", net.node("Gemm", x, net.constant(net.random.normal(0, 0.05, (512, 5)))))
    model, saved = net.save(tmp_path / "plain.onnx", x), tmp_path / "saved.onnx"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(saved)
    onnxruntime.InferenceSession(model, options)
    assert {"FusedConv", "FusedGemm", "FusedMatMul", "Gelu", "QuickGelu"} <= {*operators_in(saved)}
    expected = run_in_onnxruntime(model, images, batch=1)
    np.testing.assert_allclose(predict_array(saved, images, tmp_path), expected, atol=1e-4)
    quantized = quantize("calibrate", saved, data, tmp_path, "task=distill")
    assert decibels(run_in_onnxruntime(quantized, images, batch=1), expected) > 20
