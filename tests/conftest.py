import pytest

from support import load_images, save_branching_model, save_classifier, write_pictures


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
