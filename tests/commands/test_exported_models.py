"""torchvision's models, as PyTorch's two exporters write them."""

import warnings

import numpy as np
import onnx
import pytest

from support import (
    assert_layers_match,
    float_convolutions,
    predict_array,
    run_in_onnxruntime,
    run_stage,
)

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

FEW = [
    "train.steps=2",
    "train.batch=6",
    "train.slice=3",
    "eval.images=4",
    "data.normalize=imagenet",
]
# Random weights make a poor teacher; what counts here is that every layer runs in integers.
PLAINLY = ["quant.images=8", "quant.guard=false"]


def exported(name, exporter, folder):
    """The file, and some images for it."""
    torch.manual_seed(0)
    options = {"weights_backbone": None} if "large" in name else {}
    options |= {"image_size": 64} if "vit" in name else {}
    module = torchvision.models.get_model(name, num_classes=3, **options)
    if "vit" in name:
        module.encoder.layers = module.encoder.layers[:2]  # the others only repeat these
        torch.nn.init.normal_(module.heads.head.weight)
    images = torch.randn(5, 3, 64, 64)
    model = folder / "float.onnx"
    ways = {
        "fixed": {"args": (images[:1],), "dynamo": False, "opset_version": 17},
        "dynamic": {
            "args": (images[:1],),
            "dynamo": False,
            "opset_version": 17,
            "input_names": ["x"],
            "dynamic_axes": {"x": {0: "N"}},
        },
        "dynamo": {"args": (images[:2],), "dynamic_shapes": ({0: torch.export.Dim("N")},)},
    }
    with torch.no_grad():
        for _ in range(20):  # real statistics keep the activations alive
            module(images)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), f=model, verbose=False, **ways[exporter])
    return model, images.numpy()


def assert_matches_in_float(model, images, folder):
    expected = run_in_onnxruntime(model, images, batch=1)
    np.testing.assert_allclose(
        predict_array(model, images, folder), expected, atol=1e-4 * np.ptp(expected)
    )


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        ("convnext_tiny", "dynamo"),
        ("deeplabv3_mobilenet_v3_large", "dynamic"),
        ("densenet121", "fixed"),
        ("efficientnet_b0", "dynamic"),
        ("lraspp_mobilenet_v3_large", "fixed"),
        ("mobilenet_v3_small", "dynamo"),
        ("regnet_y_400mf", "fixed"),
        ("shufflenet_v2_x0_5", "fixed"),
        ("vit_b_32", "fixed"),
        ("vit_b_32", "dynamic"),
    ],
)
def test_an_export_runs_and_quantizes(name, exporter, data, tmp_path):
    model, images = exported(name, exporter, tmp_path)
    assert_matches_in_float(model, images, tmp_path)
    run_stage(
        "qat",
        model,
        data,
        tmp_path / "run",
        *FEW,
        *PLAINLY,
        "task=distill",
        "quant.rounding=nearest",
        # The planner leaves the lightest ones in float, which would leave nothing to compare.
        f"quant.for_speed={not name.startswith(('mobilenet_v3', 'shufflenet'))}".lower(),
    )
    written = tmp_path / "run/model.onnx"
    onnx.checker.check_model(written, full_check=True)
    assert assert_layers_match(written, images[:1], tmp_path) > 5


@pytest.mark.parametrize(
    ("name", "exporter"), [("resnet18", "dynamo"), ("resnet50", "fixed"), ("mobilenet_v2", "fixed")]
)
def test_an_export_trains_and_ships_in_integers(name, exporter, data, tmp_path):
    model, images = exported(name, exporter, tmp_path)
    assert_matches_in_float(model, images, tmp_path)
    for command, *settings in (
        ["train", "train.head=new"],
        ["qat", *PLAINLY, "quant.for_speed=false"],
    ):
        run_stage(command, model, data, tmp_path / command, *FEW, *settings)
        written = tmp_path / command / "model.onnx"
        onnx.checker.check_model(written, full_check=True)
        theirs = run_in_onnxruntime(written, images, tmp_path / "optimized.onnx", batch=1)
        np.testing.assert_allclose(
            predict_array(written, images, tmp_path), theirs, atol=1e-3 * np.ptp(theirs)
        )
    assert float_convolutions(tmp_path / "optimized.onnx") == 0
