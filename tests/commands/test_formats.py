"""What each format version wrote must open, and mean the same, for good."""

import json

import pytest
import yaml

from support import ROOT, bitflock, evaluate, run_stage

FORMAT_1 = ROOT / "tests/fixtures/format-1"


def test_a_format_1_model_brings_its_preprocessing_and_classes(tmp_path):
    model = FORMAT_1 / "run/model.onnx"
    stored = json.loads((FORMAT_1 / "run/summary.json").read_text())["metrics"]
    assert evaluate(model, FORMAT_1 / "data") == {k: stored[k] for k in ("top1", "top5", "images")}
    bitflock("predict", model, FORMAT_1 / "data/val", "--out", tmp_path)
    now, then = (
        json.loads((folder / "predictions.json").read_text())["predictions"]
        for folder in (tmp_path, FORMAT_1)
    )
    assert [p["name"] for p in now] == [p["name"] for p in then]
    assert [p["probability"] for p in now] == pytest.approx(
        [p["probability"] for p in then], abs=1e-5
    )


def test_every_setting_of_a_format_1_recipe_is_still_taken(tmp_path):
    recipe = yaml.safe_load((FORMAT_1 / "run/recipe.yaml").read_text())
    settings = [f"{key}={recipe[key]}" for key in ("seed", "task")]
    for group in ("data", "train", "quant", "eval"):
        settings += [
            f"{group}.{key}={value}" for key, value in recipe[group].items() if value is not None
        ]
    summary = run_stage(
        *recipe["stages"], FORMAT_1 / "run/model.onnx", FORMAT_1 / "data", tmp_path, *settings
    )
    assert summary.keys() >= json.loads((FORMAT_1 / "run/summary.json").read_text()).keys()
