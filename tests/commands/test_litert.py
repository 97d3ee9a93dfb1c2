"""Runs for LiteRT, judged by its interpreter, by tflite-micro, by Vela and by Ultralytics."""

import json
import zipfile

import numpy as np
import onnx
import pytest

import yolos
from litert_files import Tflite, in_tflite_micro, off_the_npu
from support import (
    Net,
    bitflock,
    decibels,
    error_of,
    inspect,
    quantize,
    run_in_onnxruntime,
    run_stage,
    save_classifier,
    save_faint_channel,
    summary_of,
    weights_of,
)

LITERT = "quant.target=litert"


def results_of(twin, images):
    written = Tflite(twin.with_suffix(".tflite"))
    return np.concatenate([written(image[None])[0] for image in images])


@pytest.mark.parametrize("io", ["float", "int8"])
def test_a_trained_classifier_is_integer_and_as_good_as_reported(io, data, images, tmp_path):
    model = save_classifier(tmp_path / "float.onnx", softmax=True)
    twin = quantize("qat", model, data, tmp_path, LITERT, f"quant.io={io}", "train.lr=0.001")
    written = Tflite(twin.with_suffix(".tflite"))
    assert written.operators(only_float=True) == []
    assert not {"TRANSPOSE", "RELU", "MINIMUM"} & set(written.operators())
    assert written.operators().count("QUANTIZE") == (io == "float")
    assert list(written.input["shape"]) == [1, 16, 16, 3]
    for port in (written.input, *written.outputs):
        assert port["dtype"] == {"float": np.float32, "int8": np.int8}[io]
    assert written.interpreter.get_signature_list()["serving_default"]["inputs"] == ["x"]
    assert inspect(twin)["violations"] == []
    assert abs(results_of(twin, images) - run_in_onnxruntime(twin, images)).max() <= 3 / 256


@pytest.mark.parametrize("per_channel", [True, False])
def test_microcontrollers_take_the_file(per_channel, data, images, tmp_path):
    model = save_classifier(tmp_path / "float.onnx", softmax=True)
    words = [LITERT, "quant.io=int8", f"quant.per_channel={per_channel}"]
    twin = quantize("calibrate", model, data, tmp_path, *words)
    file = twin.with_suffix(".tflite")
    micro = np.concatenate(in_tflite_micro(file, list(images[:, None])))
    assert abs(micro - results_of(twin, images)).max() <= 3 / 256
    assert off_the_npu(file, "ethos-u55-128") == 0


def test_verify_runs_the_tflite_file(segmenter, map_data, tmp_path):
    summary = run_stage("calibrate", segmenter, map_data, tmp_path, LITERT, "quant.io=int8")
    found = json.loads(bitflock("verify", tmp_path, "--json").stdout)
    assert found["runtime"] == "litert"
    assert found["metrics"]["miou"] == pytest.approx(summary["metrics"]["miou"], abs=0.5)
    assert min(found["latency_ms"], found["baseline_latency_ms"]) > 0
    (tmp_path / "model.tflite").write_bytes(b"none")
    assert "litert cannot run" in error_of("verify", tmp_path, status=1)


def test_the_file_says_how_to_feed_it(model, data, tmp_path):
    run_stage("calibrate", model, data, tmp_path, LITERT)
    with zipfile.ZipFile(tmp_path / "model.tflite") as archive:
        described = json.loads(archive.read("metadata.json"))
    assert json.loads(described["bitflock.data.mean"]) == [0.485, 0.456, 0.406]
    assert described["bitflock.tensors"]["x"] == {"name": "x", "axes": [0, 2, 3, 1]}


def test_free_sides_become_those_of_the_run(data, tmp_path):
    net = Net(shape=("N", 3, "height", "width"))
    model = net.save(tmp_path / "free.onnx", net.classify(net.conv("x", 3, 8, "stem"), 8))
    twin = quantize("calibrate", model, data, tmp_path, LITERT, "data.size=[12,20]")
    assert list(Tflite(twin.with_suffix(".tflite")).input["shape"]) == [1, 12, 20, 3]


@pytest.mark.parametrize(
    ("name", "options"),
    [("yolov8n-seg", {}), ("yolov8n-pose", {}), ("yolo26n", {"nms": False})],
)
def test_ultralytics_finds_in_it_what_it_does_in_the_twin(name, options, data, tmp_path):
    ultralytics = pytest.importorskip("ultralytics")
    model = yolos.export(name, tmp_path, **options)
    words = [LITERT, "quant.guard=false", "quant.rounding=nearest", "quant.activation_bits=16"]
    words += ["task=distill", "quant.equalize=false", "quant.correct_bias=false"]
    run_stage("calibrate", model, data, tmp_path / "run", *words)
    image = next((data / "train/red").iterdir())
    twins, own = (
        ultralytics.YOLO(tmp_path / f"run/model.{kind}")(image, conf=0.001)[0]
        for kind in ("onnx", "tflite")
    )
    assert own.names == twins.names
    best = twins.boxes.data[0]
    nearest = (own.boxes.data - best).abs().amax(1).argmin()
    np.testing.assert_allclose(own.boxes.data[nearest], best, atol=0.1)
    if "pose" in name:
        np.testing.assert_allclose(own.keypoints.data[nearest], twins.keypoints.data[0], atol=0.1)
    if "seg" in name:
        assert (own.masks.data[nearest] != twins.masks.data[0]).float().mean() < 0.01
    found = json.loads(bitflock("verify", tmp_path / "run", "--json").stdout)
    assert found["metrics"]["sqnr"] == pytest.approx(found["reported"]["sqnr"], abs=1)


def test_boxes_and_scores_are_joined_in_float(data, tmp_path):
    net = Net()
    stem = net.node("Relu", net.conv("x", 3, 8, "stem"))
    boxes = net.node("Mul", net.conv(stem, 8, 4, "boxes"), net.constant(640))
    scores = net.node("Sigmoid", net.conv(stem, 8, 3, "scores"))
    model = net.save(tmp_path / "float.onnx", net.node("Concat", boxes, scores, axis=1))
    twin = quantize("calibrate", model, data, tmp_path, LITERT, "quant.io=int8")
    written = Tflite(twin.with_suffix(".tflite"))
    assert written.operators(only_float=True) == ["MUL", "LOGISTIC", "CONCATENATION"]
    assert written.outputs[0]["dtype"] == np.float32


@pytest.mark.parametrize("is_hard", [False, True])
def test_a_faint_channel_is_equalized_across_its_activation(is_hard, data, images, tmp_path):
    model = save_faint_channel(tmp_path / "float.onnx", is_hard)
    exact, closeness = run_in_onnxruntime(model, images), []
    for setting in ("quant.equalize=false", "seed=0"):
        words = [LITERT, "task=distill", "quant.guard=false", setting]
        twin = quantize("calibrate", model, data, tmp_path / setting, *words)
        closeness.append(decibels(results_of(twin, images).transpose(0, 3, 1, 2), exact))
    assert closeness[1] > closeness[0] + 10


def test_a_run_names_what_will_run_in_float(data, tmp_path):
    net = Net()
    x = net.conv("x", 3, 8, "stem")
    x = net.node("Div", x, net.node("Add", net.node("Sigmoid", x), net.constant(1)))
    x = net.node("Div", x, net.node("Exp", net.conv(x, 8, 8, "divisor", gain=0.1)))
    model = net.save(tmp_path / "float.onnx", net.classify(x, 8))
    words = ["--data", data, "--out", tmp_path / "run", LITERT, "task=distill"]
    assert "no integer kernel for Div," in bitflock("calibrate", model, *words).stderr
    assert "DIV" in Tflite(tmp_path / "run/model.tflite").operators(only_float=True)
    assert summary_of(tmp_path / "run")["metrics"]["sqnr"] > 25


def test_inspect_names_each_broken_rule(branching, data, tmp_path):
    def rules(file):
        return " ".join(one["rule"] for one in inspect(file, LITERT)["violations"])

    wide = quantize("calibrate", branching, data, tmp_path / "wide", "quant.activation_bits=16")
    assert "not signed and symmetric" in rules(wide)
    assert "must be quantized" in rules(wide)
    twin = quantize("calibrate", branching, data, tmp_path, LITERT)
    changed = onnx.load(twin)
    for tensor in changed.graph.initializer:
        if tensor.name.startswith("sigmoid") and tensor.name.endswith("_s"):
            assert weights_of(twin)[tensor.name] == 1 / 256
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(1 / 255), tensor.name))
    onnx.save(changed, tmp_path / "changed.onnx")
    assert "not the fixed one of a Sigmoid" in rules(tmp_path / "changed.onnx")


def test_a_tflite_file_of_the_users_own_is_kept(model, data, tmp_path):
    file = tmp_path / "run/model.tflite"
    file.parent.mkdir()
    file.write_bytes(b"mine")
    words = ["calibrate", model, "--data", data, "--out", file.parent]
    assert "model.tflite" in error_of(*words, LITERT)
    bitflock(*words)
    bitflock(*words, "--force")
    assert file.read_bytes() == b"mine"
    bitflock(*words, "--force", LITERT)
    again = ["qat", file.with_suffix(".onnx"), "--data", data, "--out", tmp_path / "again"]
    (tmp_path / "again").mkdir()
    (tmp_path / "again/model.tflite").write_bytes(b"mine")
    assert "model.tflite" in error_of(*again)  # the model itself names the target
    bitflock(*words, "--force")
    assert not file.exists()


def test_ultralytics_map_of_classes_is_not_taken_for_boxes(data, images, tmp_path):
    net = Net(metadata={"author": "Ultralytics"})
    classes = net.node("ArgMax", net.conv("x", 3, 5, "last"), axis=1, keepdims=0)
    output = net.node("Cast", classes, to=onnx.TensorProto.UINT8)
    model = onnx.load(net.save(tmp_path / "float.onnx", output, ["N", 16, 16]))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    onnx.save(model, tmp_path / "float.onnx")
    twin = quantize("calibrate", tmp_path / "float.onnx", data, tmp_path, LITERT, "task=distill")
    assert np.mean(results_of(twin, images) == run_in_onnxruntime(twin, images)) > 0.99
