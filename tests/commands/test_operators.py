"""ONNX's own node tests, for each operator that docs/models.md lists."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from support import ROOT, Net, predict_array, run_in_onnxruntime, run_stage

LISTED = re.findall(
    r"`(\w+)`", (ROOT / "docs/models.md").read_text().split("## Operators")[1].split("\n\n")[1]
)
TYPES = [np.float32, np.float64, np.int64, np.int32, np.int8, np.uint8, np.bool_]
# The limits that the same page states.
LEFT_OUT = re.compile(
    r"_1d|_3d|averagepool.*dilations|with_argmax|training|_mask|blocked|maxpool_2d_uint8|_empty"
)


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


def check(case, folder):
    (first, *others), (expected, *_) = arrays_of(case)
    for port, value in zip(case.model.graph.input[1:], others, strict=True):
        case.model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(value), port.name)
        )
    folder.mkdir()
    onnx.save(case.model, folder / "model.onnx")
    actual = predict_array(folder / "model.onnx", first, folder)
    np.testing.assert_allclose(actual, expected, case.rtol, 1e-5, err_msg=case.name, strict=True)


@pytest.mark.parametrize("op", sorted(set(LISTED) - {"Constant"}))  # it has no input to feed
def test_node_cases(op, cases, tmp_path):
    own = [case for case in cases if case.model.graph.node[0].op_type == op]
    assert own
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda case: check(case, tmp_path / case.name), own))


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

    run_stage("train", model, data, tmp_path / "run", "train.steps=1", "train.lr=0")
    onnx.checker.check_model(tmp_path / "run/model.onnx", full_check=True)
    np.testing.assert_allclose(
        run_in_onnxruntime(tmp_path / "run/model.onnx", images), expected, rtol=1e-4
    )
