"""Weights from torchvision and timm, against their own logits."""

import functools
import http.server
import os
import threading

import numpy as np
import pytest

from support import bitflock, decibels, error_of, inspect, predict_array, run_stage, weights_of

torch = pytest.importorskip("torch")
vision = pytest.importorskip("torchvision.models")
timm = pytest.importorskip("timm")
safetensors = pytest.importorskip("safetensors.torch")

IMAGES = np.random.default_rng(0).normal(size=(4, 3, 64, 80)).astype(np.float32)


def settled(module):
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.uniform_(layer.weight, 0.5, 1)
    with torch.no_grad():
        module.train()(torch.from_numpy(IMAGES))
        return module.eval(), module(torch.from_numpy(IMAGES)).numpy()


def as_checkpoint(module, path):
    weights = {f"module.{name}": value for name, value in module.state_dict().items()}
    torch.save(
        {"epoch": 3, "best": np.float32(0.5), "state_dict": weights}, path, pickle_protocol=4
    )


SAVERS = {
    "a.safetensors": lambda module, path: safetensors.save_file(module.state_dict(), path),
    "a.pth": lambda module, path: torch.save(
        module.to(memory_format=torch.channels_last).state_dict(), path
    ),
    "old.pth": lambda module, path: torch.save(
        module.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "checkpoint.pt": as_checkpoint,
    "whole.pt": lambda module, path: torch.save(module, path),
}


@pytest.mark.parametrize(
    ("make", "file"),
    [
        (lambda: timm.create_model("resnet18"), "a.safetensors"),
        (lambda: timm.create_model("mobilenetv2_100", num_classes=7), "checkpoint.pt"),
        (vision.resnet50, "a.pth"),
        (vision.mobilenet_v2, "old.pth"),
        (vision.mobilenet_v2, "whole.pt"),
    ],
)
def test_weights_give_their_makers_logits(make, file, tmp_path):
    torch.manual_seed(0)
    module, logits = settled(make())
    SAVERS[file](module, tmp_path / file)
    assert decibels(predict_array(tmp_path / file, IMAGES, tmp_path), logits) > 70


@pytest.fixture(scope="module")
def mobilenet(tmp_path_factory):
    path = tmp_path_factory.mktemp("hub") / "owner/name/resolve/main/model.safetensors"
    path.parent.mkdir(parents=True)
    weights = settled(vision.mobilenet_v2())[0].state_dict()
    safetensors.save_file({name: value.half() for name, value in weights.items()}, path)
    return path


@pytest.mark.parametrize("name", ["mobilenetv2", "deeplabv3lite"])
def test_a_built_in_model_starts_from_them(name, mobilenet, data, map_data, tmp_path):
    words = [
        f"zoo.weights={mobilenet}",
        "train.steps=2",
        "train.batch=4",
        "train.freeze=features",
        "data.size=32",
    ]
    run_stage("train", f"zoo:{name}", data if name == "mobilenetv2" else map_data, tmp_path, *words)
    ours, theirs = weights_of(tmp_path / "model.onnx"), safetensors.load_file(mobilenet)
    for key in ("features.0.0.weight", "features.17.conv.1.0.weight"):
        assert (ours[key][:, :3] == theirs[key].numpy()).all()
    assert not ours["features.0.0.weight"][:, 3:].any()
    assert inspect(tmp_path / "model.onnx")["outputs"][0]["shape"][1] == (
        3 if name == "mobilenetv2" else 4
    )


def test_weights_are_downloaded_once(mobilenet, monkeypatch, tmp_path):
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=mobilenet.parents[4]
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        first = inspect("hf:owner/name", "--workers=2")
        assert "404" in error_of("inspect", "hf:owner/other")
        assert "must be hf:OWNER/NAME" in error_of("inspect", "hf:../name")
        server.shutdown()
    assert inspect("zoo:mobilenetv2", "zoo.weights=hf:owner/name") == first
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["model.safetensors"]


def test_nothing_in_a_file_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"trap": Trap(), "model": vision.mobilenet_v2().state_dict()}, tmp_path / "a.pth")
    bitflock("inspect", tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["a.safetensors", "a.pth", "old.pth"])
def test_a_cut_file_is_named(file, tmp_path):
    SAVERS[file](vision.mobilenet_v2(), tmp_path / file)
    for size in (5_000_000, 3000, 20):
        os.truncate(tmp_path / file, size)
        assert f"'{tmp_path / file}': it is damaged or truncated" in error_of(
            "inspect", tmp_path / file
        )


def test_other_architectures_are_refused(mobilenet, data, tmp_path):
    torch.save(vision.resnet34().state_dict(), tmp_path / "a.pth")
    assert "export any other model to ONNX" in error_of("inspect", tmp_path / "a.pth")
    for command in (["eval"], ["train", "--out", tmp_path / "run"]):
        message = error_of(*command, "zoo:resnet18", "--data", data, f"zoo.weights={mobilenet}")
        assert "are those of a mobilenetv2" in message
