import pytest

from support import save_classifier, write_pictures


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_pictures(root / "train", 43, seed=1)
    write_pictures(root / "val", 21, seed=2)
    return root


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("model") / "model.onnx")
