"""Each operator that is written for LiteRT computes what ONNX Runtime does with the twin."""

import numpy as np
import onnx
import pytest

from blocks import BLOCKS, floats, save_blocks, single
from litert_files import Tflite
from support import decibels, error_of, inspect, outputs_in_onnxruntime, quantize


@pytest.mark.parametrize(
    ("setting", "least", "in_float"),
    [
        ("quant.activation_bits=8", 33, []),
        ("quant.activation_bits=16", 40, ["PRELU", "L2_NORMALIZATION"]),
        ("quant.layers=[*_in=a16]", 33, ["PRELU"]),
        ("quant.layers=[*=float,stem=w8a8]", 45, None),
    ],
)
def test_each_block_gives_what_its_twin_does(setting, least, in_float, data, images, tmp_path):
    model = save_blocks(tmp_path / "blocks.onnx", BLOCKS)
    words = ["quant.target=litert", setting, "quant.guard=false", "task=distill"]
    twin = quantize("calibrate", model, data, tmp_path, *words, "quant.rounding=nearest")
    written = Tflite(twin.with_suffix(".tflite"))
    if in_float is not None:
        assert written.operators(only_float=True) == in_float
        assert inspect(twin)["violations"] == []
    apart = {}
    feeds = {"x": images[:1]}
    for name, own, twins, exact in zip(
        BLOCKS,
        written(images[:1]),
        outputs_in_onnxruntime(twin, feeds),
        outputs_in_onnxruntime(model, feeds),
        strict=True,
    ):
        own = own.transpose(0, 3, 1, 2)
        if decibels(own, twins) < least or decibels(own, exact) < 18:
            apart[name] = decibels(own, twins), decibels(own, exact)
    assert apart == {}


def test_an_activation_that_litert_lacks_is_looked_up(data, images, tmp_path):
    def mish(net, x):
        return net.node("Mul", x, net.node("Tanh", net.node("Softplus", x)))

    model = save_blocks(tmp_path / "mish.onnx", {"mish": mish})
    twin = quantize("calibrate", model, data, tmp_path, "quant.target=litert", "task=distill")
    written = Tflite(twin.with_suffix(".tflite"))
    assert (written.operators().count("GATHER"), written.operators(only_float=True)) == (1, [])
    (twins,) = outputs_in_onnxruntime(twin, {"x": images[:1]})
    assert decibels(written(images[:1])[0].transpose(0, 3, 1, 2), twins) > 40


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("same", ["CONV_2D"]),
        ("padded_apart", ["CONV_2D"]),
        ("not_same", ["PAD", "CONV_2D"]),
        ("spelled_hard_swish", ["CONV_2D", "HARD_SWISH"]),
        ("gelu", ["CONV_2D", "GELU"]),
        ("attention", ["FULLY_CONNECTED", "BATCH_MATMUL", "SOFTMAX", "BATCH_MATMUL"]),
    ],
)
def test_a_block_takes_no_more_operators_than_it_needs(name, operators, data, tmp_path):
    model = save_blocks(tmp_path / "block.onnx", {name: BLOCKS[name]})
    words = ["quant.target=litert", "quant.io=int8", "task=distill"]
    twin = quantize("calibrate", model, data, tmp_path, *words)
    assert Tflite(twin.with_suffix(".tflite")).operators()[2:-1] == operators


@pytest.mark.parametrize(
    ("op", "constants", "attributes", "words"),
    [
        ("InstanceNormalization", [floats(8)] * 2, {}, "cannot write InstanceNormalization (node"),
        ("Resize", [[], np.float32([1, 1, 2, 2])], {"mode": "cubic"}, "(Resize): it is cubic"),
        ("Resize", [[], np.float32([1, 1, 2, 2])], {"nearest_mode": "ceil"}, "samples otherwise"),
        ("Pad", [[0, 0, 1, 1] * 2], {"mode": "edge"}, "(Pad): LiteRT pads only by"),
        (
            "AveragePool",
            [],
            {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
            "padding",
        ),
    ],
)
def test_what_cannot_be_written_is_refused_first(op, constants, attributes, words, data, tmp_path):
    single("refused", op, *constants, **attributes)
    model = save_blocks(tmp_path / "block.onnx", {"refused": BLOCKS.pop("refused")})
    onnx.checker.check_model(model)
    run = ["--data", data, "--out", tmp_path / "run", "quant.target=litert", "task=distill"]
    assert words in error_of("qat", model, *run)
    assert not (tmp_path / "run").exists()
