"""Files for Qualcomm's NPUs, in the simulator of their HTP back end."""

import json

import onnx
import onnxruntime
import pytest

from blocks import BLOCKS, save_blocks
from support import bitflock, decibels, inspect, quantize, run_stage

QNN = "quant.target=qnn"
CODES = ("QuantizeLinear", "DequantizeLinear")


@pytest.fixture(scope="module")
def on_htp():
    qnn = pytest.importorskip("onnxruntime_qnn")
    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())

    def run(model, feeds):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices(
            [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME],
            {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"},
        )
        return onnxruntime.InferenceSession(model, options).run(None, feeds)

    yield run
    onnxruntime.unregister_execution_provider_library(qnn.EP_NAME)


def outside_units(file):
    """The operators that do not lie between codes of one type."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.value_info, *graph.output)}
    stored = {one.name: one.data_type for one in graph.initializer}
    makers = {output: node for node in graph.node for output in node.output}
    readers = {name: node for node in graph.node for name in node.input}
    found = set()
    for node in graph.node:
        if node.op_type in (*CODES, "Relu", "Clip"):
            continue
        after = readers.get(node.output[0])
        if after and after.op_type in ("Relu", "Clip"):
            after = readers.get(after.output[0])
        before = [makers[name] for name in node.input if name in makers]
        widths = {types[one.input[0]] for one in before if one.input[0] not in stored}
        if (
            any(one.op_type != "DequantizeLinear" for one in before)
            or not after
            or after.op_type != "QuantizeLinear"
            or widths != {types[after.output[0]]}
            or (
                node.op_type not in ("Resize", "Pad")
                and any(stored.get(name) == onnx.TensorProto.FLOAT for name in node.input)
            )
        ):
            found.add(node.op_type)
    return found


@pytest.mark.parametrize(
    "setting", ["quant.activation_bits=8", "quant.activation_bits=16", "quant.layers=[*_in=a16]"]
)
def test_each_block_runs_there_in_integers(setting, on_htp, data, images, tmp_path):
    left_out = ("views", "gelu", "spelled_hard_swish", "normalized_sum")
    blocks = {name: make for name, make in BLOCKS.items() if not name.startswith(left_out)}
    model = save_blocks(tmp_path / "blocks.onnx", blocks)
    words = [QNN, setting, "quant.guard=false", "task=distill", "quant.rounding=nearest"]
    file = quantize("calibrate", model, data, tmp_path, *words)
    assert outside_units(file) == set()
    assert inspect(file)["violations"] == []
    feeds, options = {"x": images[:1]}, onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    on_cpu = onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"]
    )  # cannot saturate
    results = zip(blocks, on_htp(file, feeds), on_cpu.run(None, feeds), strict=True)
    closeness = {name: decibels(own, theirs) for name, own, theirs in results}
    assert {name: figure for name, figure in closeness.items() if figure < 25} == {}


def test_verify_scores_a_trained_file_in_the_simulator(on_htp, model, data, tmp_path):
    words = [QNN, "train.steps=4", "eval.images=6", "quant.layers=[depthwise=a16]"]
    run_stage("qat", model, data, tmp_path / "first", *words)
    first = tmp_path / "first/model.onnx"
    summary = run_stage("qat", first, data, tmp_path, "train.steps=4", "eval.images=6")
    assert len(onnx.load(tmp_path / "model.onnx").graph.node) == len(onnx.load(first).graph.node)
    found = json.loads(bitflock("verify", tmp_path / "first", "--json").stdout)
    assert (found["runtime"], found["baseline_latency_ms"]) == ("qnn", None)
    assert found["metrics"]["sqnr"] > min(30, summary["metrics"]["sqnr"] - 3)


def test_inspect_names_each_broken_rule(data, tmp_path):
    blocks = {name: BLOCKS[name] for name in ("offsets", "silu")}
    model = save_blocks(tmp_path / "blocks.onnx", blocks)
    free = onnx.load(model)
    free.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    onnx.save(free, model)
    words = ["quant.target=tidl", "task=distill", "quant.layers=[silu_in=a16]"]
    file = quantize("calibrate", model, data, tmp_path, *words)
    rules = " ".join(one["rule"] for one in inspect(file, QNN)["violations"])
    for rule in ("size is not fixed", "another width", "constant is not", "must be quantized"):
        assert rule in rules
