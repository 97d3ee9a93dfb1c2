import os
import shutil
import subprocess
import sys

import pytest

import maps
from boxes import scenes, small_cfg, write, write_dataset
from running import BUILD
from support import (
    PLAIN,
    load_images,
    run_stage,
    save_branching_model,
    save_classifier,
    write_pictures,
)

# A test runs on the CPU unless it asks for a GPU.
ENVIRONMENT = dict(os.environ)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Else Ultralytics would look for the internet, report its use and install packages.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
os.environ.setdefault("YOLO_CONFIG_DIR", str(BUILD))
sys.modules["openvino_telemetry"] = None  # and so would OpenVINO


def real_gpus():
    if "CUDA_VISIBLE_DEVICES" in ENVIRONMENT or not shutil.which("nvidia-smi"):
        return ENVIRONMENT.get("CUDA_VISIBLE_DEVICES", "")
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return ",".join(map(str, range(listed.count("UUID: GPU"))))


@pytest.fixture
def test_device(monkeypatch, tmp_path):
    """Commands find four of tests/stand_in's GPUs. Returns the file that those log to."""
    monkeypatch.setenv("BITFLOCK_CUDA_MODULE", str(BUILD / "libtest_device.so"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "device.log"))
    return tmp_path / "device.log"


@pytest.fixture(params=["test device", "real GPU"])
def gpu(request, monkeypatch):
    if request.param == "test device":
        request.getfixturevalue("test_device")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", real_gpus() or pytest.skip("needs a GPU"))


@pytest.fixture(params=["cpu", "test device"])
def each_device(request):
    if request.param != "cpu":
        request.getfixturevalue("test_device")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_pictures(root / "train", 43, seed=1)
    write_pictures(root / "val", 21, seed=2)
    return root


@pytest.fixture(scope="session")
def images(data):
    return load_images(sorted(data.glob("train/*/*.png")))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="session")
def branching(tmp_path_factory):
    return save_branching_model(tmp_path_factory.mktemp("model") / "branching.onnx")


@pytest.fixture(scope="session")
def box_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    return write_dataset(root, train=scenes(43, 1), val=scenes(21, 2, first=100))


@pytest.fixture(scope="session")
def detector(tmp_path_factory, box_data):
    """Trained from a cfg alone, in the number format that every CPU has."""
    folder = tmp_path_factory.mktemp("detector")
    cfg = write(folder / "small.cfg", small_cfg())
    settings = ["train.steps=400", "train.lr=0.01", "train.precision=float32"]
    run_stage("train", cfg, box_data, folder / "run", *settings)
    return folder / "run/model.onnx"


@pytest.fixture(scope="session")
def map_data(tmp_path_factory):
    """With all three kinds of targets. Some lack one, and every third mask is ignored whole."""
    training = maps.scenes(43, 1)
    for index, parts in enumerate(training.values()):
        parts["masks"][: maps.HEIGHT * (index % 3 == 0)] = 255
        parts.pop({1: "depth", 2: "motion"}.get(index % 7), None)
    parts = ("previous", "masks", "depth", "motion")
    return maps.write_dataset(
        tmp_path_factory.mktemp("maps"), parts, train=training, val=maps.scenes(9, 2)
    )


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory, map_data):
    folder = tmp_path_factory.mktemp("segmenter")
    fresh = maps.save_segmenter(folder / "fresh.onnx")
    run_stage("train", fresh, map_data, folder / "run", *PLAIN, "train.steps=60", "train.lr=0.03")
    return folder / "run/model.onnx"
