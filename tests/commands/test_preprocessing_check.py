import shlex

import numpy as np
import pytest

from support import PLAIN, Net, bitflock, evaluate, write_pictures


@pytest.fixture
def photos(tmp_path):
    return write_pictures(tmp_path / "data/val", 60).parent


def colour_model(path, order, offsets=(0, 0, 0)):
    """Scores each of these channels by its mean."""
    net = Net()
    means = net.node("Flatten", net.node("GlobalAveragePool", "x"))
    weights = net.constant(np.eye(3)[order])
    return net.save(path, net.node("Gemm", means, weights, net.constant(offsets), transB=1))


def warnings_of(*command):
    return [line for line in bitflock(*command).stderr.splitlines() if line.startswith("warning")]


@pytest.mark.parametrize(
    ("order", "offsets"),
    [([0, 1, 2], (0, 0, 0)), ([2, 1, 0], (20, 0, -20))],
    ids=["bgr", "0 to 255"],
)
def test_a_far_better_preprocessing_is_named_and_can_be_pasted(order, offsets, photos, tmp_path):
    model = colour_model(tmp_path / "model.onnx", order, offsets)
    (warning,) = warnings_of("eval", model, "--data", photos, *PLAIN, "--workers=2")
    assert "looks wrong: top1 is 33.3 on 60 images, but 100.0 with" in warning
    advice = shlex.split(warning.split(" with ")[1])
    assert evaluate(model, photos, *advice)["top1"] == 100
    assert warnings_of("eval", model, "--data", photos, *advice) == []


def test_guessing_is_named_before_the_work(photos, tmp_path):
    model = colour_model(tmp_path / "model.onnx", [1, 1, 1])
    messages = bitflock(
        "calibrate",
        model,
        "--data",
        photos / "val",
        f"data.val={photos}/val",
        "--out",
        tmp_path / "run",
    ).stderr
    assert messages.index("scores near chance") < messages.index("finding ranges")
    unscored = ["--out", tmp_path / "long", "eval.images=0", "train.batch=1", "train.steps=100"]
    assert "near chance" in warnings_of("qat", model, "--data", photos / "val", *unscored)[0]
