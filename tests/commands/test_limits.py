"""What lies past a limit is refused, and a model reads only its own folder. bench/limits.py holds
the limits on time and memory."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from oversized import CASES, FIXTURES, external_tensor, model_of, port, written
from running import Running
from support import Net, error_of, predict_array

ONE = np.float32(1).tobytes()
ZEROS = np.zeros((1, 3, 8, 8), np.float32)


@pytest.mark.parametrize("name", CASES)
def test_an_oversized_input_is_refused(name, tmp_path):
    message = error_of(*CASES[name].make(tmp_path))
    assert CASES[name].message in message
    assert len(message) < 1000


def test_a_real_number_is_not_cast_to_a_whole_one(tmp_path):
    model = onnx.load(FIXTURES / "codec/model.onnx")
    (entry,) = (entry for entry in model.metadata_props if entry.key == "bitflock.codec.tables")
    tables = json.loads(entry.value)
    tables["bounds"][0] = -1e99
    entry.value = json.dumps(tables)
    onnx.save(model, tmp_path / "m.onnx")
    files = [tmp_path / "m.onnx", FIXTURES / "codec/stream.bfc"]
    assert "tables is missing or damaged" in error_of("decode", *files, "--out", tmp_path / "a.png")


def model_with_data_at(path, location):
    return written(path, model_of(tensors=[external_tensor("c", str(location))]))


@pytest.mark.parametrize("location", ["../secret", "sub/../../secret", "/", "link", "up/secret"])
def test_external_data_cannot_leave_the_models_folder(location, tmp_path):
    # The name of its folder begins with that of the model's.
    secret = written(tmp_path / "model-2/secret", ONE)
    written(tmp_path / "secret", ONE)
    model = model_with_data_at(tmp_path / "model/m.onnx", secret if location == "/" else location)
    (tmp_path / "model/link").symlink_to(secret)
    (tmp_path / "model/up").symlink_to("..")
    assert "must lie in the model's folder" in error_of("inspect", model)


def test_a_download_cache_may_link_a_model_and_its_data(tmp_path):
    model_with_data_at(tmp_path / "blobs/1", "m.data")
    written(tmp_path / "blobs/2", ONE)
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/m.data").symlink_to("../blobs/2")
    assert (predict_array(tmp_path / "snapshot/m.onnx", ZEROS, tmp_path) == 1).all()


def test_subgraphs_run_up_to_their_limit(tmp_path):
    def nested(depth):
        node = helper.make_node("Relu", ["x"], ["t0"])
        for level in range(depth):
            then = helper.make_graph([node], "then", [], [port(f"t{level}")])
            other = helper.make_graph([], "else", [], [port("x")])
            output = "c" if level == depth - 1 else f"t{level + 1}"
            node = helper.make_node("If", ["yes"], [output], then_branch=then, else_branch=other)
        yes = numpy_helper.from_array(np.array(True), "yes")
        return written(tmp_path / "m.onnx", model_of([node], [yes]))

    assert (predict_array(nested(16), ZEROS + 1, tmp_path) == 2).all()
    assert "limit of 16" in error_of("inspect", nested(17))


def test_a_long_chain_of_nodes_fills_no_stack(data, tmp_path):
    net = Net()
    tensor = net.conv("x", 3, 4, "first")
    for _ in range(3000):
        tensor = net.node("LeakyRelu", tensor, alpha=0.999)
    model = net.save(tmp_path / "m.onnx", net.classify(net.conv(tensor, 4, 4, "last"), 4), ["N", 3])
    words = ["--data", data, "--out", tmp_path / "run", "quant.equalize=true", "quant.images=4"]
    # A small stack stands in for a chain that would take a minute.
    with Running("calibrate", model, *words, prefix=["prlimit", "--stack=262144"]) as run:
        assert run.finish() == 0, run.messages()
