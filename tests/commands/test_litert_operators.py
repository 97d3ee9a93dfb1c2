"""Each operator that is written for LiteRT computes what ONNX Runtime does with the twin."""

import numpy as np
import onnx
import pytest

from litert_files import Tflite
from support import Net, decibels, error_of, inspect, outputs_in_onnxruntime, port, quantize

# Each makes a map of 8 channels from one of 8 by 16 by 16.
BLOCKS = {}


def block(make):
    BLOCKS[make.__name__] = make


def single(name, op, *constants, **attributes):
    def make(net, x):
        own = [
            net.constant(one, dtype=np.asarray(one).dtype) if len(one) else "" for one in constants
        ]
        return net.node(op, x, *own, **attributes)

    BLOCKS[name] = make


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.3, shape).astype(np.float32)


single("valid", "Conv", floats(8, 8, 3, 2), strides=[1, 2])
single("same", "Conv", floats(8, 8, 3, 3), floats(8), strides=[2, 2], pads=[0, 0, 1, 1])
single("not_same", "Conv", floats(8, 8, 3, 3), strides=[2, 2], pads=[1] * 4)
single("dilated", "Conv", floats(8, 1, 3, 3), group=8, dilations=[2, 3], pads=[2, 3, 2, 3])
single("grouped", "Conv", floats(8, 4, 3, 3), group=2, auto_pad="SAME_LOWER", strides=[2, 1])
single("up", "ConvTranspose", floats(8, 8, 4, 4), floats(8), strides=[2, 2], pads=[1] * 4)
single(
    "up_cropped",
    "ConvTranspose",
    floats(8, 8, 3, 3),
    strides=[2, 3],
    pads=[1, 0, 1, 2],
    output_padding=[1, 0],
)
single("max_pool", "MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
single("max_pool_ceil", "MaxPool", kernel_shape=[3, 2], strides=[2, 3], ceil_mode=1)
single("mean_inside", "AveragePool", kernel_shape=[3, 3], pads=[1] * 4)
single("mean_padded", "AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
single("mean_of_all", "AveragePool", kernel_shape=[16, 16])
single("largest", "GlobalMaxPool")
single("sums", "ReduceSum", [3])
single(
    "nearest",
    "Resize",
    [],
    np.float32([1, 1, 2, 3]),
    coordinate_transformation_mode="asymmetric",
    nearest_mode="floor",
)
single("bilinear", "Resize", [], [], [1, 8, 23, 40], mode="linear")
single(
    "corners",
    "Resize",
    [],
    [],
    [1, 8, 9, 31],
    mode="linear",
    coordinate_transformation_mode="align_corners",
)
single("reflected", "Pad", [0, 0, 1, 2, 0, 0, 3, 0], mode="reflect")
single("filled", "Pad", [0, 0, 1, 2, 0, 0, 3, 0], np.float32([9]))
single("strided", "Slice", [1, 15], [16, -99], [2, 3], [2, -3])
single("gathered", "Gather", [5, -1, 0, 0], axis=2)
single("tiled", "Tile", [1, 1, 2, 1])
single("turned", "Transpose", perm=[0, 1, 3, 2])
single("softmax", "Softmax", axis=1)
single("gains", "Mul", floats(8, 1, 1))
single("offsets", "Sub", floats(1, 8, 16, 16))
single("divided", "Div", 2 + floats(16, 16))
single("squared", "Pow", np.float32([2]))
single("at_least", "Max", floats(16))
single("prelu", "PRelu", floats(8, 1, 1))
single("layer_norm", "LayerNormalization", 1 + floats(16), floats(16))
for op in ("Abs", "Elu", "Exp", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"):
    single(op.lower(), op)


@block
def multiplier(net, x):
    return net.conv(net.conv(x, 8, 16, "multiplier", group=8), 16, 8, "narrow", 1)


@block
def padded_apart(net, x):
    padded = net.node("Pad", x, net.integers(0, 0, 0, 0, 0, 0, 1, 1))
    return net.node("Conv", padded, net.constant(floats(8, 8, 3, 3)), strides=[2, 2])


@block
def clipped(net, x):
    return net.node("Clip", net.conv(x, 8, 8, "clipped"), net.constant(-0.3), net.constant(0.5))


@block
def normalized_sum(net, x):
    return net.node("Relu", net.norm(net.node("Add", x, net.node("Tanh", x)), 8, "norm"))


@block
def silu(net, x):
    x = net.conv(x, 8, 8, "before_silu")
    return net.node("Mul", x, net.node("Sigmoid", x))


@block
def spelled_hard_swish(net, x):
    x = net.conv(x, 8, 8, "before_hard_swish", gain=20)
    gate = net.node("Clip", net.node("Add", x, net.constant(3)), net.constant(0), net.constant(6))
    return net.node("Div", net.node("Mul", x, gate), net.constant(6))


@block
def gelu(net, x):
    x = net.conv(x, 8, 8, "before_gelu")
    gate = net.node(
        "Add", net.node("Erf", net.node("Div", x, net.constant(2**0.5))), net.constant(1)
    )
    return net.node("Mul", net.node("Mul", x, gate), net.constant(0.5))


@block
def squeeze_and_excite(net, x):
    pooled = net.node("ReduceMean", x, axes=[2, 3])
    return net.node("Mul", net.node("HardSigmoid", net.conv(pooled, 8, 8, "gate", 1)), x)


@block
def channel_shuffle(net, x):
    groups = net.node("Reshape", x, net.integers(1, 2, 4, 16, 16))
    turned = net.node("Transpose", groups, perm=[0, 2, 1, 3, 4])
    return net.node("Reshape", turned, net.integers(1, 8, 16, 16))


@block
def pixel_shuffle(net, x):
    deep = net.node("SpaceToDepth", x, blocksize=2)
    return net.node("DepthToSpace", deep, blocksize=2, mode="CRD")


@block
def joined(net, x):
    return net.node("Concat", x, net.constant(floats(1, 8, 1, 16)), net.node("Sigmoid", x), axis=2)


@block
def attention(net, x):
    rows = net.node("Transpose", x, perm=[0, 2, 3, 1])
    keys = net.node(
        "Add", net.node("MatMul", rows, net.constant(floats(8, 8))), net.constant(floats(8))
    )
    logits = net.node("MatMul", rows, net.node("Transpose", keys, perm=[0, 1, 3, 2]))
    mixed = net.node("MatMul", net.node("Softmax", logits), keys)
    return net.node("Transpose", mixed, perm=[0, 3, 1, 2])


def views(seed):
    """Reshapes and Transposes at random, whose result depends on where each element went."""

    def make(net, x):
        random = np.random.default_rng(seed)
        for _ in range(4):
            cuts = np.sort(random.integers(0, 12, random.integers(1, 4)))
            sizes = 2 ** np.diff([0, *cuts, 11])
            x = net.node("Reshape", x, net.integers(*sizes))
            x = net.node("Transpose", x, perm=random.permutation(len(sizes)).tolist())
        return net.node("Reshape", x, net.integers(1, 8, 16, 16))

    return make


BLOCKS |= {f"views{seed}": views(seed) for seed in range(24)}


def save_blocks(path, blocks):
    net = Net(shape=(1, 3, 16, 16))
    stem = net.conv("x", 3, 8, "stem")
    # A layer of its own keeps each block from sharing a scale with the others.
    ends = [
        net.conv(make(net, net.conv(stem, 8, 8, f"{name}_in", 1)), 8, 4, name + "_last", 1)
        for name, make in blocks.items()
    ]
    return net.save(path, ends[0], outputs=[port(end, None) for end in ends[1:]])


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
