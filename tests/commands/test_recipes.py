import json
import shutil

import pytest

from support import bitflock, error_of, evaluate, results_in, run_stage, summary_of

CHAIN = """
inputs: {model: model.onnx, data: images}
train.batch: 16
stages:
  - train:
      train: {steps: 3, lr: 0.01}
  - calibrate
  - qat:
      train.steps: 2
  - eval
"""


def run_recipe(text, model, data, out, *arguments):
    recipe = out.with_suffix(".yaml")
    recipe.write_text(text)
    bitflock("run", recipe, "--model", model, "--data", data, "--out", out, *arguments)
    return (out / "model.onnx").read_bytes()


@pytest.fixture(scope="module")
def chain(model, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    shutil.copy(model, folder / "model.onnx")
    (folder / "images").symlink_to(data)
    (folder / "chain.yaml").write_text(CHAIN)
    bitflock("run", folder / "chain.yaml", "--out", folder / "run")
    return folder / "run"


def test_a_chain_equals_its_commands(chain, model, data, tmp_path):
    first = ["train.batch=16", "train.steps=3", "train.lr=0.01"]
    run_stage("train", model, data, tmp_path / "a", *first)
    trained = tmp_path / "a/model.onnx"
    run_stage("qat", trained, data, tmp_path / "b", "train.batch=16", "train.steps=2")
    assert (chain / "stages/1-train.onnx").read_bytes() == trained.read_bytes()
    assert (chain / "model.onnx").read_bytes() == (tmp_path / "b/model.onnx").read_bytes()


def test_a_chain_reports_its_first_input_and_last_output(chain, model, data):
    summary = summary_of(chain)
    assert [stage["stage"] for stage in summary["stages"]] == ["train", "calibrate", "qat", "eval"]
    assert summary["baseline"]["top1"] == evaluate(model, data)["top1"]
    assert summary["metrics"]["top1"] == evaluate(chain / "model.onnx", data)["top1"]
    lines = map(json.loads, (chain / "metrics.jsonl").read_text().splitlines())
    assert [(line["step"], line["stage"]) for line in lines] == list(
        enumerate(["train"] * 3 + ["qat"] * 2, 1)
    )


def test_a_chains_own_recipe_reproduces_it(chain, tmp_path):
    bitflock("run", chain / "recipe.yaml", "--out", tmp_path, "--workers=2")
    assert results_in(tmp_path) == results_in(chain)


@pytest.mark.parametrize(
    "command",
    [
        ["train", "train.epochs=1", "train.head=new", "train.freeze=[stem,bl*]"],
        ["calibrate", "quant.calibrator=percentile", "quant.percentile=99.123456789"],
        ["qat", "train.steps=2", "data.mean=[0.1,0.2,0.3]", "data.augment=[]", "train.lr=1e-7"],
    ],
)
def test_a_commands_own_recipe_reproduces_it(command, model, data, tmp_path):
    odd = tmp_path / "a: b #é'"
    odd.symlink_to(data)
    run_stage(command[0], model, odd, tmp_path / "first", *command[1:])
    bitflock("run", tmp_path / "first/recipe.yaml", "--out", tmp_path / "again")
    assert results_in(tmp_path / "again") == results_in(tmp_path / "first")


def test_a_recipe_extends_others_and_the_nearer_one_wins(chain, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/seed.yaml").write_text("seed: 7\nquant.images: 9")
    bases = f"[{chain.parent}/chain.yaml, sub/seed.yaml]"
    (tmp_path / "top.yaml").write_text(f"extends: {bases}\nseed: 8\ntrain.epochs: 1")
    bitflock("run", tmp_path / "top.yaml", "--out", tmp_path / "extended")
    same = ["seed=8", "quant.images=9", "train.epochs=1"]
    bitflock("run", chain.parent / "chain.yaml", "--out", tmp_path / "given", *same)
    assert results_in(tmp_path / "extended") == results_in(tmp_path / "given")

    (tmp_path / "other.yaml").write_text("extends: extended/recipe.yaml\nstages: [eval]")
    assert "top1" in bitflock("run", tmp_path / "other.yaml", "--out", tmp_path / "other").stdout
    onto_its_base = ["run", tmp_path / "other.yaml", "--out", tmp_path / "extended", "--force"]
    assert "would overwrite the input" in error_of(*onto_its_base)


def test_the_command_line_overrides_the_recipe(model, data, tmp_path):
    run_recipe(CHAIN, model, data, tmp_path / "run", "train.epochs=2")
    assert [stage["steps"] for stage in summary_of(tmp_path / "run")["stages"]] == [6, 0, 6, 0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("extends: recipe.yaml", "extends itself"),
        ("extends: absent.yaml", "absent.yaml': No such file"),
        ("stages: [qat]\ntrain:\n  epoch: 1", "line 3: unknown setting 'train.epoch'; did you"),
        ("stages: [qat, train]", "in stage 2 (train): the model is quantized already"),
        ("stages: [train, qat: {train.freeze: nope}]", "in stage 2 (qat): train.freeze"),
        pytest.param("#" * (1 << 21), "limit of 1 MiB", id="large"),
    ],
)
def test_a_mistake_in_any_stage_is_refused_before_the_first(text, expected, model, data, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    inputs = ["--model", model, "--data", data, "--out", tmp_path / "run"]
    assert expected in error_of("run", tmp_path / "recipe.yaml", *inputs)
    assert not (tmp_path / "run").exists()
