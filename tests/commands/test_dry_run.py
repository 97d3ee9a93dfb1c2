import json

import pytest

import maps
from boxes import scenes, write_images, write_xview
from support import ROOT, bitflock, error_of, run_stage, write_pictures

CODEC = ROOT / "tests/fixtures/format-1/codec/model.onnx"


def estimate(*arguments):
    return json.loads(bitflock(*arguments, "--dry-run", "--json").stdout)


def test_a_dry_run_knows_the_steps_and_the_size_and_writes_nothing(model, data, tmp_path):
    (tmp_path / "recipe.yaml").write_text("stages: [train: {train.epochs: 3}, qat, eval]")
    command = ["--model", model, "--data", data, "--out", tmp_path / "run", "train.batch=8"]
    command = ["run", tmp_path / "recipe.yaml", *command, "--workers=2"]
    foreseen = estimate(*command)
    assert not (tmp_path / "run").exists()
    assert foreseen["seconds"] > 0
    assert foreseen["memory_bytes"] > 1 << 25
    bitflock(*command)
    stages = json.loads((tmp_path / "run/summary.json").read_text())["stages"]
    for brief, whole in zip(foreseen["stages"], stages, strict=True):
        assert (brief["stage"], brief["steps"]) == (whole["stage"], whole["steps"])
        assert brief["size_bytes"] == pytest.approx(whole["size_bytes"], rel=0.05)


def test_a_dry_run_of_a_long_sweep_takes_two_steps_of_each_run(model, data):
    words = ["train", model, "--data", data, "--sweep", "train.steps=2,1000000000"]
    short, long = estimate(*words)["stages"]
    assert (short["run"], long["steps"]) == ("1-train.steps=2", 10**9)
    assert long["seconds"] > 1000
    assert "nothing was written" in bitflock(*words, "--dry-run").stdout


def test_a_dry_run_refuses_what_the_run_would(model, data, tmp_path):
    run_stage("calibrate", model, data, tmp_path)
    command = ["qat", model, "--dry-run", "--data"]
    assert "already holds a run" in error_of(*command, data, "--out", tmp_path)
    assert "is no folder" in error_of(*command, data, "--out", tmp_path / "model.onnx/run")
    damaged = write_pictures(tmp_path / "damaged", 9)
    (damaged / "red/empty.png").touch()
    assert "empty.png" in error_of(*command, damaged)
    assert "--out is required" in error_of("qat", model, "--data", data)


def resnet(name, folder, classes):
    """Stands in for the weights that a recipe would download."""
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    torch.manual_seed(0)
    torch.save(timm.create_model(name, num_classes=classes).state_dict(), folder / "weights.pth")
    return folder / "weights.pth"


def small_inputs(recipe, folder, request):
    data = folder / "data"
    if recipe.startswith("imagenet"):
        weights = resnet(recipe.split("-")[1], folder, 3)
        return ["--model", weights, "--data", write_pictures(data, 3)]
    if recipe.startswith("codec"):
        trained = ["--model", CODEC] if "ssim" in recipe else []
        return [*trained, "--data", write_pictures(data, 4, size=200)]
    if recipe == "camvid":
        maps.write_dataset(data, ["masks"], train=maps.scenes(4, 1), val=maps.scenes(2, 2))
        weights = resnet("resnet18", folder, 1000)
        return ["--data", data, f"zoo.weights={weights}", "data.ignore=255"]
    if recipe == "xview":
        write_images(data / "train_images", named := dict(list(scenes(5, 1).items())[3:]), ".tif")
        write_xview(data / "xView_train.geojson", named)
        return ["--data", data]
    model, data = map(request.getfixturevalue, ("detector", "box_data"))
    return ["--model", model, "--data", data]


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (ROOT / "recipes").iterdir()))
def test_every_shipped_recipe_passes_a_dry_run(recipe, tmp_path, request):
    inputs = small_inputs(recipe, tmp_path, request)
    stages = estimate("run", ROOT / f"recipes/{recipe}.yaml", *inputs)["stages"]
    assert sum(stage["steps"] for stage in stages) > 2
