"""Weights from torchvision and timm, against their own logits."""

import argparse
import contextlib
import functools
import http.server
import json
import os
import shutil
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
        (vision.resnet50, "whole.pt"),
        (lambda: timm.create_model("resnet18"), "whole.pt"),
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


@contextlib.contextmanager
def hub(folder, cache, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


def test_weights_are_downloaded_once(mobilenet, monkeypatch, tmp_path):
    with hub(mobilenet.parents[4], tmp_path, monkeypatch):
        first = inspect("hf:owner/name", "--workers=2")
        assert "404" in error_of("inspect", "hf:owner/other")
        assert "must be hf:OWNER/NAME" in error_of("inspect", "hf:../name")
    assert inspect("zoo:mobilenetv2", "zoo.weights=hf:owner/name") == first
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["model.safetensors"]


def test_a_config_is_downloaded_even_for_cached_weights(mobilenet, monkeypatch, tmp_path):
    remote = shutil.copytree(mobilenet.parent, tmp_path / "hub/owner/name/resolve/main")
    config = {"architecture": "mobilenetv2_100", "model_args": {"output_stride": 16}}
    (remote / "config.json").write_text(json.dumps(config))
    with hub(tmp_path / "hub", tmp_path, monkeypatch):
        assert "sets output_stride to 16" in error_of("inspect", "hf:owner/name")
    (tmp_path / "bitflock/owner/name/config.json").unlink()
    assert inspect("hf:owner/name")["parameters"] > 0  # nothing answers now
    with hub(tmp_path / "hub", tmp_path, monkeypatch):
        assert "sets output_stride to 16" in error_of("inspect", "hf:owner/name")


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


def test_a_config_that_names_another_network_is_heeded(map_data, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("resnet18"), tmp_path, safe_serialization=True)
    weights = tmp_path / "model.safetensors"
    assert inspect(weights)["parameters"] > 0
    blurred = timm.create_model("resnetblur18")
    timm.models._hub.save_for_hf(blurred, tmp_path, safe_serialization=True)
    assert 'names the network "resnetblur18"' in error_of("inspect", weights)
    encoder = ["zoo:deeplabv3lite", "--data", map_data, f"zoo.weights={weights}"]
    assert "resnetblur18" in error_of("train", *encoder, "--out", tmp_path / "run")


def resnet_with(**layers):
    module = vision.resnet18()
    for name, layer in layers.items():
        setattr(module, name, layer)
    return module


def timm_checkpoint(**arguments):
    weights = timm.create_model("resnet18").state_dict()
    return {"state_dict": weights, "args": argparse.Namespace(model="resnet18", **arguments)}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: timm_checkpoint(gp=None) | {"arch": "resnetblur18"}, "resnetblur18"),
        (lambda: timm_checkpoint(gp="max"), 'global_pool to "max"'),
        (lambda: timm_checkpoint(model_kwargs={"output_stride": 8}), "output_stride to 8"),
        (lambda: timm.create_model("resnet18", act_layer="silu"), "SiLU"),
        (lambda: timm.create_model("resnet18", output_stride=16), "has a"),
        (lambda: resnet_with(maxpool=torch.nn.Identity()), "'maxpool' is a"),
        (lambda: resnet_with(conv1=torch.nn.Conv2d(3, 64, 7, 1, 3, bias=False)), "stride of 1"),
        (lambda: resnet_with(conv1=torch.nn.Conv2d(3, 64, 7, 2, 3)).state_dict(), "'conv1.bias'"),
        (lambda: resnet_with(relu=torch.nn.PReLU()).state_dict(), "'relu.weight'"),
        (lambda: resnet_with(bn1=torch.nn.GroupNorm(32, 64)).state_dict(), "'bn1.bias'"),
    ],
)
def test_a_file_that_shows_another_network_is_refused(make, named, tmp_path):
    torch.save(make(), tmp_path / "a.pth")
    assert named in error_of("inspect", tmp_path / "a.pth")


def test_safetensors_metadata_may_name_the_network(tmp_path):
    weights, path = vision.resnet18().state_dict(), tmp_path / "a.safetensors"
    safetensors.save_file(weights, path, {"format": "pt", "architecture": "resnetblur18"})
    assert "resnetblur18" in error_of("inspect", path)
