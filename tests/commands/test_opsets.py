"""A file means what ONNX Runtime takes it for, and is written at the opset that it came with."""

import signal

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from boxes import small_cfg, write
from support import (
    PLAIN,
    Net,
    at_step,
    bitflock,
    decibels,
    error_of,
    inspect,
    operators_in,
    outputs_in_onnxruntime,
    port,
    predict_arrays,
    quantize,
    run_stage,
)

IMAGES = {"x": np.random.default_rng(0).random((2, 3, 16, 16), np.float32)}


class Changed(Net):
    """Side by side, the operators whose form or meaning has changed, as one opset spells them."""

    def __init__(self, opset):
        super().__init__(opset=opset)
        self.x = self.node("Relu", self.norm(self.conv("x", 3, 4, "stem"), 4, "norm"))
        parts = (self.reductions, self.resizes, self.windows, self.shapes, self.later)
        self.results = [result for part in parts for result in part()]

    def moved(self, op, since, x, **lists):
        if self.opset < since:
            return self.node(op, x, **lists)
        return self.node(op, x, *(self.integers(*values) for values in lists.values()))

    def reductions(self):
        for op in ("Mean", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare", "Prod", "Sum"):
            yield self.moved(f"Reduce{op}", 13 if op == "Sum" else 18, self.x, axes=[1])
        yield self.node("ReduceMean", self.x)
        for op in ("Softmax", "LogSoftmax"):
            yield self.node(op, self.x)
            yield from (self.node(op, self.x, axis=axis) for axis in (1, 2, 3))

    def resize(self, scales, **options):
        if self.opset < 9:
            return self.node("Upsample", self.x, scales=scales, **options)
        given = self.constant(scales) if isinstance(scales, list) else scales
        inputs = [given] if self.opset < 11 else [self.constant([]), given]
        return self.node("Upsample" if self.opset < 10 else "Resize", self.x, *inputs, **options)

    def resizes(self):
        pairs = [(2, 2), (1.5, 2.7), (1, 1.05)]
        if self.opset >= 10:
            pairs += [(0.75, 0.75), (0.3, 1), (0.6, 1.7), (2.5, 0.4)]
        for mode in ("nearest", "linear"):
            yield from (self.resize([1.0, 1.0, *map(float, pair)], mode=mode) for pair in pairs)
        if self.opset >= 10:
            sizes = self.node("Cast", self.node("Shape", self.x), to=TensorProto.FLOAT)
            wanted = self.node("Mul", sizes, self.constant([1, 1, 0.75, 1.25]))
            yield self.resize(self.node("Div", wanted, sizes), mode="nearest")
            shrinking = onnx.numpy_helper.from_array(np.float32([1, 1, 0.7, 0.7]))
            yield self.resize(self.node("Constant", value=shrinking), mode="nearest")
        if self.opset in (11, 12):
            rule = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
            yield self.resize([1, 1, 0.75, 1.5], nearest_mode="floor", **rule)

    def windows(self):
        window = {"kernel_shape": [3, 3], "strides": [2, 2]}
        options = [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"pads": [1, 0, 1, 1]}]
        if self.opset >= 10:
            options += [{"ceil_mode": 1}, {"ceil_mode": 1, "pads": [1] * 4}]
        for option in options:
            yield self.node("MaxPool", self.x, **window, **option)
            for counted in (0, 1):
                yield self.node(
                    "AveragePool", self.x, count_include_pad=counted, **window, **option
                )
        for option in [*options[:3], {"output_shape": [32, 32]}]:
            weights = self.constant(self.random.normal(size=(4, 2, 3, 3)))
            yield self.node("ConvTranspose", self.x, weights, **window, **option)

    def shapes(self):
        yield self.moved("Slice", 10, self.x, starts=[1, -5], ends=[-1, 99], axes=[2, 3])
        for mode in ("constant", "reflect", "edge"):
            yield self.moved("Pad", 11, self.x, pads=[0, 0, 1, 2, 0, 0, 3, 1])
            self.nodes[-1].attribute.append(helper.make_attribute("mode", mode))
        for key, inputs in (("min", []), ("max", [""])):
            bound = ([], {key: 0.5}) if self.opset < 11 else ([*inputs, self.constant(0.5)], {})
            yield self.node("Clip", self.x, *bound[0], **bound[1])
        yield self.moved("Squeeze", 13, self.moved("Unsqueeze", 13, self.x, axes=[1, 3]), axes=[3])
        count = {"num_outputs": 2} if self.opset >= 18 else {}
        self.nodes.append(helper.make_node("Split", [self.x], ["a", "b"], axis=1, **count))
        yield self.node("Sub", "a", "b")
        yield self.node("Dropout", self.x)
        yield self.node("DepthToSpace", self.x, blocksize=2)

    def later(self):
        if self.opset >= 11:
            branch = f"b () => (float[] r) {{ r = ReduceMax<axes = [1]>({self.x}) }}"
            if self.opset >= 18:
                axes = "k = Constant<value_ints = [1]>()"
                branch = f"b () => (float[] r) {{ {axes}\n r = ReduceMax({self.x}, k) }}"
            body = onnx.parser.parse_graph(branch)
            yield self.node(
                "If", self.constant(True, dtype=bool), then_branch=body, else_branch=body
            )
            places = self.constant([[0, 1, 2]], dtype=np.int64)
            merge = {"reduction": "add"} if self.opset >= 16 else {}
            yield self.node("ScatterND", self.x, places, self.constant(np.ones((1, 16))), **merge)
        if self.opset >= 13:
            yield self.node("Squeeze", self.node("GlobalMaxPool", self.x), self.integers())
        if self.opset >= 14:
            yield self.node("Reshape", self.x, self.integers(-1, 64), allowzero=1)
            yield self.node("HardSwish", self.x)
        if self.opset >= 16:
            sizes = self.node("Shape", self.x, start=2)
            yield self.node("Mul", self.x, self.node("ConstantOfShape", sizes))
            grid = self.node("Reshape", self.node("Tanh", self.x), self.integers(0, 16, 32, 2))
            yield self.node(
                "GridSample", self.x, grid, mode="cubic" if self.opset >= 20 else "bicubic"
            )

    def write(self, path):
        rows = [self.node("Reshape", result, self.integers(-1)) for result in self.results]
        return self.save(path, rows[0], ["rows"], outputs=[port(r, [r]) for r in rows[1:]])


def opset_of(path):
    """The file must be valid, in the oldest format that has its opset."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version == helper.find_min_ir_version_for(model.opset_import)
    assert "bitflock.opset" not in {entry.key for entry in model.metadata_props}
    return model.opset_import[0].version


def assert_same(net, actual, expected):
    for name, ours, theirs in zip(net.results, actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=name, strict=True)


@pytest.mark.parametrize("opset", range(7, 22))
def test_each_opset_keeps_its_meaning_and_is_written_again(opset, tmp_path):
    net = Changed(opset)
    model = net.write(tmp_path / "float.onnx")
    expected = outputs_in_onnxruntime(model, IMAGES)
    assert_same(net, predict_arrays(model, IMAGES, tmp_path), expected)

    still = ["train.steps=1", "train.lr=0", "train.freeze=norm", "train.batch=2"]
    run_stage("train", model, tmp_path / "inputs.npz", tmp_path / "run", *still, "task=distill")
    assert opset_of(tmp_path / "run/model.onnx") == max(opset, 13)
    assert_same(net, outputs_in_onnxruntime(tmp_path / "run/model.onnx", IMAGES), expected)


def gated(path, opset):
    net = Net(opset=opset)
    stem = net.node("Relu", net.norm(net.conv("x", 3, 16, "stem"), 16, "norm"))
    gate = net.node("Sigmoid", net.node("ReduceMean", stem, axes=[2, 3]))
    wide = net.node("Relu", net.conv(net.node("Mul", stem, gate), 16, 16, "wide"))
    return net.save(path, net.classify(wide, 16))


@pytest.mark.parametrize(
    ("command", "setting", "opset", "written"),
    [
        ("calibrate", "quant.target=onnxruntime", 11, 13),
        ("calibrate", "quant.target=tensorrt", 13, 13),
        ("calibrate", "quant.target=tidl", 14, 14),
        ("qat", "quant.target=openvino", 17, 17),
        ("calibrate", "quant.activation_bits=6", 13, 13),
        ("calibrate", "quant.weight_bits=4", 13, 21),
        ("calibrate", "quant.activation_bits=16", 17, 21),
        ("train", "train.batch_norm=restore", 13, 13),
        ("codebook", "seed=0", 15, 15),
    ],
)
def test_only_the_bits_raise_the_opset(command, setting, opset, written, data, tmp_path):
    model = gated(tmp_path / "float.onnx", opset)
    result = quantize(command, model, data, tmp_path, setting)
    assert opset_of(result) == written
    outputs = outputs_in_onnxruntime(result, IMAGES)[0]
    assert decibels(predict_arrays(result, IMAGES, tmp_path)[0], outputs) > 30


def test_the_opset_outlasts_stages_and_checkpoints(data, tmp_path):
    recipe = write(tmp_path / "recipe.yaml", "stages:\n- train: {}\n- calibrate: {}\n- qat: {}\n")
    inputs = ["--model", gated(tmp_path / "float.onnx", 16), "--data", data]
    words = [*PLAIN, "train.steps=4", "checkpoint.steps=1", "--out", tmp_path / "run"]
    error_of("run", recipe, *inputs, *words, fault=at_step(7, "raise", signal.SIGKILL), status=1)
    assert "resuming qat" in bitflock("resume", tmp_path / "run").stderr
    assert opset_of(tmp_path / "run/model.onnx") == 16


@pytest.mark.parametrize("name", ["resnet20", "deeplabv3lite", "mbt2018-mean"])
def test_built_in_models_ask_for_the_least(name, data, map_data, tmp_path):
    size = "data.size=64" if name.startswith("mbt") else "data.size=32"
    images = map_data if name.startswith("deep") else data
    run_stage("train", f"zoo:{name}", images, tmp_path, "train.steps=1", "train.batch=2", size)
    assert opset_of(tmp_path / "model.onnx") == 13


def test_darknets_mish_is_spelled_out_and_found_again(box_data, tmp_path):
    cfg = write(tmp_path / "small.cfg", small_cfg().replace("leaky", "mish"))
    run_stage("train", cfg, box_data, tmp_path / "float", "train.steps=1")
    trained = tmp_path / "float/model.onnx"
    assert opset_of(trained) == 13
    assert "Softplus" in operators_in(trained)
    images = {onnx.load(trained).graph.input[0].name: np.tile(IMAGES["x"], (4, 4))}
    theirs = outputs_in_onnxruntime(trained, images)[0]
    assert decibels(predict_arrays(trained, images, tmp_path)[0], theirs) > 80
    bits = ["quant.target=tidl", "quant.activation_bits=8"]
    run_stage("calibrate", trained, box_data, tmp_path / "run", *bits)
    assert opset_of(tmp_path / "run/model.onnx") == opset_of(tmp_path / "run/model.clip.onnx") == 13
    assert not inspect(tmp_path / "run/model.onnx")["violations"]


def test_a_tail_keeps_its_old_meaning(data, tmp_path):
    net = Net((1, 3, 16, 16), opset=10)
    features = net.conv("x", 3, 4, "stem")
    scores = net.node("Reshape", features, net.integers(-1))
    net.nodes.append(helper.make_node("TopK", [scores, net.integers(4)], ["best", "places"]))
    boxes = net.node("Mul", net.node("Reshape", "best", net.integers(1, 4)), net.constant(0))
    boxes = net.node("Add", boxes, net.constant([[1, 2, 9, 12]]))
    crops = net.node("RoiAlign", features, boxes, net.integers(0), output_height=2, output_width=2)
    model = net.save(tmp_path / "float.onnx", crops)
    result, image = quantize("calibrate", model, data, tmp_path), {"x": IMAGES["x"][:1]}
    assert opset_of(result) == 13
    assert decibels(*(outputs_in_onnxruntime(file, image)[0] for file in (result, model))) > 30


@pytest.mark.parametrize("opset", [9, 15])
def test_batch_normalization_in_training_mode_is_refused(opset, tmp_path):
    net = Net(opset=opset)
    output = net.norm(net.conv("x", 3, 4, "stem"), 4, "norm")
    net.nodes[-1].output.extend("abcd" if opset < 14 else "ab")
    net.nodes[-1].attribute.extend([helper.make_attribute("training_mode", 1)] * (opset >= 14))
    model = net.save(tmp_path / "float.onnx", output, ("N", 4, 16, 16))
    assert "'norm' is a BatchNormalization in training mode" in error_of("inspect", model)


def test_tensorflows_rule_for_the_nearest_is_not_applied_to_blending(tmp_path):
    net = Net(opset=11)
    rule = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    inputs = ["x", net.constant([]), net.constant([1, 1, 2, 2])]
    model = net.save(tmp_path / "float.onnx", net.node("Resize", *inputs, mode="linear", **rule))
    np.save(tmp_path / "x.npy", IMAGES["x"])
    message = error_of("predict", model, tmp_path / "x.npy", "--out", tmp_path / "out")
    assert "'tf_half_pixel_for_nn' is not supported" in message


def test_a_valid_pool_passes_over_its_pads(tmp_path):
    net = Net(opset=9)
    pooled = net.node("MaxPool", "x", kernel_shape=[3, 3], auto_pad="VALID", pads=[1] * 4)
    model = net.save(tmp_path / "float.onnx", pooled, ("N", 3, "height", "width"))
    np.testing.assert_array_equal(
        predict_arrays(model, IMAGES, tmp_path), outputs_in_onnxruntime(model, IMAGES)
    )
