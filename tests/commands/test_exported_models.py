"""torchvision's classifiers, as PyTorch's two exporters write them."""

import warnings

import numpy as np
import onnx
import pytest

from support import float_convolutions, predict_array, run_in_onnxruntime, run_stage

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        ("resnet18", False),
        ("resnet18", True),
        ("resnet50", False),
        ("mobilenet_v2", False),
        ("mobilenet_v2", True),
    ],
)
def test_an_export_runs_trains_and_quantizes(name, dynamo, data, tmp_path):
    torch.manual_seed(0)
    module = torchvision.models.get_model(name, num_classes=3)
    images = torch.randn(5, 3, 64, 64)
    model = tmp_path / "float.onnx"
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for _ in range(20):  # real statistics keep the activations alive
            module(images)
        expected = module.eval()(images).numpy()
        torch.onnx.export(module, (images[:1],), model, dynamo=dynamo, verbose=False)
    images = images.numpy()
    np.testing.assert_allclose(
        predict_array(model, images, tmp_path), expected, atol=1e-3 * np.ptp(expected)
    )

    few = ["train.steps=2", "train.batch=6", "train.slice=3", "eval.images=4", "quant.images=16"]
    for command, *settings in (["train", "train.head=new"], ["qat"]):
        run_stage(command, model, data, tmp_path / command, *few, *settings)
        written = tmp_path / command / "model.onnx"
        onnx.checker.check_model(written, full_check=True)
        theirs = run_in_onnxruntime(written, images, tmp_path / "optimized.onnx", batch=1)
        np.testing.assert_allclose(
            predict_array(written, images, tmp_path), theirs, atol=1e-3 * np.ptp(theirs)
        )
    assert float_convolutions(tmp_path / "optimized.onnx") == 0
