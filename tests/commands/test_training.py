import json

import numpy as np
import onnx
import pytest
import yaml

from support import (
    CLASSES,
    PLAIN,
    bitflock,
    evaluate,
    load_images,
    run_in_onnxruntime,
    run_stage,
    save_classifier,
    unjudged_qat,
    weights_of,
    write_pictures,
)


def forward_in_pytorch(functional, w, x):
    """The model of save_classifier."""

    def layer(x, name):
        sums = functional.conv2d(x, w[f"{name}.conv.weight"], w[f"{name}.conv.bias"], padding=1)
        norm = [w[f"{name}.norm.{key}"] for key in ("mean", "var", "weight", "bias")]
        return functional.batch_norm(sums, *norm, training=True)

    pooled = functional.max_pool2d(layer(x, "stem").relu(), 3, 2, 1)
    x = (layer(pooled, "block") + pooled).relu()
    x = functional.conv2d(x, w["depthwise.weight"], w["depthwise.bias"], 2, 1, groups=16)
    return functional.linear(functional.relu6(x).mean((2, 3)), w["fc.weight"], w["fc.bias"])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_steps_are_those_of_pytorch(optimizer, data, tmp_path):
    torch = pytest.importorskip("torch")
    model = save_classifier(tmp_path / "float.onnx", softmax=True)
    settings = [
        "train.steps=4",
        "train.batch=43",
        "train.slice=43",
        "train.lr=0.01",
        "train.warmup=0",
    ]
    settings += [
        f"train.optimizer={optimizer}",
        "train.weight_decay=0.1",
        "data.augment=[]",
        *PLAIN,
    ]
    run_stage("train", model, data, tmp_path / "run", *settings)

    files = sorted(data.glob("train/*/*.png"))
    images = torch.tensor(load_images(files))
    labels = torch.tensor([CLASSES.index(file.parent.name) for file in files])
    weights = {name: torch.tensor(value) for name, value in weights_of(model).items()}
    groups = [
        {
            "params": [
                w.requires_grad_()
                for name, w in weights.items()
                if name.endswith(("weight", "bias")) and (w.dim() > 1) == decays
            ],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    theirs = (
        torch.optim.SGD(groups, 0.01, 0.9, nesterov=True)
        if optimizer == "sgd"
        else torch.optim.AdamW(groups, 0.01)
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 4)
    for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines():
        loss = torch.nn.functional.cross_entropy(
            forward_in_pytorch(torch.nn.functional, weights, images), labels
        )
        assert json.loads(line)["loss"] == pytest.approx(loss.item(), rel=1e-3)
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        schedule.step()
    for name, ours in weights_of(tmp_path / "run/model.onnx").items():
        # Normalization cancels the bias before it, whose gradient is then noise that AdamW follows.
        if optimizer == "sgd" or not name.endswith(("conv.bias", "mean")):
            np.testing.assert_allclose(ours, weights[name].detach(), atol=2e-4, err_msg=name)


def test_short_slices_weigh_what_they_should(model, data, tmp_path):
    settings = [
        "train.steps=2",
        "train.batch=43",
        "train.optimizer=sgd",
        "train.lr=0.1",
        "train.freeze=*.norm",
    ]
    for size in (43, 10):
        run_stage("train", model, data, tmp_path / str(size), *settings, f"train.slice={size}")
    whole, sliced = (weights_of(tmp_path / size / "model.onnx") for size in ("43", "10"))
    assert abs(whole["fc.weight"] - weights_of(model)["fc.weight"]).max() > 0.01
    for name, expected in whole.items():
        np.testing.assert_allclose(sliced[name], expected, atol=1e-5)


def test_a_zoo_model_learns_and_later_commands_need_no_flags(data, tmp_path):
    summary = run_stage(
        "train",
        "zoo:resnet20",
        data,
        tmp_path,
        "train.steps=30",
        "data.mean=0.3",
        "data.channels=bgr",
    )
    trained = tmp_path / "model.onnx"
    onnx.checker.check_model(trained, full_check=True)
    assert (summary["status"], summary["steps"], summary["metrics"]["top1"]) == ("done", 30, 100)
    assert summary["baseline"]["top1"] < 70
    assert evaluate(trained, data) == summary["metrics"]
    recipe = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    assert (recipe["train"]["lr"], recipe["data"]["size"], recipe["stages"]) == (
        0.003,
        [16, 16],
        ["train"],
    )

    bitflock("predict", trained, data / "val", "--out", tmp_path / "seen", "--workers=2")
    predictions = json.loads((tmp_path / "seen/predictions.json").read_text())["predictions"]
    files = sorted(data.glob("val/*/*.png"))
    assert [(p["image"], p["name"]) for p in predictions] == [
        (str(f), f.parent.name) for f in files
    ]
    bgr = np.ascontiguousarray(load_images(files, 0.3, [0.229, 0.224, 0.225])[:, ::-1])
    odds = np.exp(run_in_onnxruntime(trained, bgr))
    np.testing.assert_allclose(
        [p["probability"] for p in predictions], odds.max(1) / odds.sum(1), rtol=1e-4
    )


def test_a_new_head_trains_on_frozen_layers(tmp_path):
    model = save_classifier(tmp_path / "float.onnx", classes=7, softmax=True)
    data = write_pictures(tmp_path / "data", 40, classes=["cold", "warm"])
    summary = run_stage(
        "train",
        model,
        data,
        tmp_path / "run",
        "train.head=new",
        "train.freeze=*",
        "train.steps=100",
    )
    assert summary["metrics"]["top1"] == 100
    onnx.checker.check_model(tmp_path / "run/model.onnx", full_check=True)
    before, after = weights_of(model), weights_of(tmp_path / "run/model.onnx")
    assert after.pop("head.weight").shape == (2, 16)
    assert after.pop("head.bias").shape == (2,)
    assert all(np.array_equal(value, before[name]) for name, value in after.items())


def test_freezing_a_layer_keeps_its_statistics_too(model, data, tmp_path):
    run_stage("train", model, data, tmp_path, "train.freeze=[stem,fc.bias]", "train.steps=2")
    before, after = weights_of(model), weights_of(tmp_path / "model.onnx")
    kept = {
        name
        for name, value in after.items()
        if np.array_equal(value, before[name]) and value.ndim > 0
    }
    assert kept == {name for name in before if name.startswith("stem.")} | {"fc.bias"}


def test_qat_leaves_frozen_layers_as_calibrated(model, data, tmp_path):
    run_stage("calibrate", model, data, tmp_path / "before")
    settings = ["train.freeze=stem", "train.steps=5", "train.lr=0.01"]
    after = weights_of(unjudged_qat(model, data, tmp_path / "after", *settings))
    before = weights_of(tmp_path / "before/model.onnx")
    moved = {name for name in after if not np.array_equal(after[name], before[name])}
    assert not any(name.startswith(("stem", "x_")) for name in moved)
    assert {"block.conv.weight_q", "block.conv.weight_s"} <= moved
    assert any(name.startswith("relu") for name in moved)


def test_keeping_the_best_survives_a_run_that_gets_worse(model, data, tmp_path):
    worsening = ["task=distill", "train.steps=32", "train.lr=0.001", "train.weight_decay=30"]
    last, best = (
        evaluate(
            unjudged_qat(model, data, tmp_path / keep, *worsening, f"train.keep={keep}"),
            data,
            f"train.teacher={model}",
        )
        for keep in ("last", "best")
    )
    assert best["sqnr"] > last["sqnr"] + 3
