"""A setting on the command line must have an effect. One in a recipe need not."""

import pytest

from support import PLAIN, bitflock, error_of, summary_of


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["calibrate", "train.lr=0.1"], "used only by train, qat, codebook"),
        (["qat", "codebook.size=1MB", "--dry-run"], "codebook.size has no effect in qat"),
        (["train", "--sweep", "quant.weight_bits=4,8"], "quant.weight_bits has no effect"),
        (["train", "zoo.weights=mine.pth"], "only on a model zoo:NAME"),
        (["train", "--sweep", "codec.lambda=1,2"], "for task codec and this is classify"),
        (["train", "data.rotation=10"], "unless data.augment has affine"),
        (["calibrate", "quant.guard=true", "quant.weight_bits=4"], "no effect below 8 bits"),
    ],
)
def test_a_run_refuses_what_none_of_its_stages_uses(words, expected, model, data, tmp_path):
    command, *rest = words
    place = ["--data", data, "--out", tmp_path / "run", *PLAIN]
    assert expected in error_of(command, model, *place, *rest)
    assert not (tmp_path / "run").exists()


def test_eval_and_predict_refuse_it_too(model, data, tmp_path):
    assert "no effect in eval" in error_of("eval", model, "--data", data, "quant.weight_bits=4")
    words = [data / "val", "--out", tmp_path, "detect.confidence=0.5", *PLAIN]
    assert "this is classify" in error_of("predict", model, *words)


def test_one_stage_that_uses_it_is_enough_and_a_recipe_may_hold_any(model, data, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("stages: [train, calibrate]\ncodebook.blocks: large\ndetect.nms: 0.5")
    command = ["run", recipe, "--model", model, "--data", data, "--out", tmp_path / "run", *PLAIN]
    assert "any stage of this run" in error_of(*command, "codebook.blocks=large")
    bitflock(*command, "train.steps=1", "quant.images=8")
    assert summary_of(tmp_path / "run")["steps"] == 1


def test_one_run_of_a_sweep_that_uses_it_is_enough(model, data, tmp_path):
    words = ["--sweep", "quant.calibrator=max,percentile", "quant.percentile=99.9", *PLAIN]
    table = bitflock("calibrate", model, "--data", data, "--out", tmp_path, *words).stdout
    assert table.count(" done ") == 2
