"""What each format version wrote must open, and mean the same, for good."""

import json
import shutil

import pytest

from support import ROOT, bitflock, evaluate, inspect, run_stage, summary_of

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


def test_a_format_1_recipe_still_runs(tmp_path):
    inputs = ["--model", FORMAT_1 / "run/model.onnx", "--data", FORMAT_1 / "data"]
    bitflock("run", FORMAT_1 / "run/recipe.yaml", *inputs, "--out", tmp_path)
    assert summary_of(tmp_path).keys() >= summary_of(FORMAT_1 / "run").keys()


def test_a_format_1_checkpoint_still_resumes(tmp_path):
    """It is from step 2 of the second stage. `stopped.jsonl` is the log of the unbroken run."""
    run = shutil.copytree(FORMAT_1 / "stopped", tmp_path / "run")
    inputs = ["--model", FORMAT_1 / "float.onnx", "--data", FORMAT_1 / "data"]
    assert "resuming qat after step 2" in bitflock("resume", run, *inputs).stderr
    now, then = (
        [json.loads(line)["loss"] for line in log.read_text().splitlines()]
        for log in (run / "metrics.jsonl", FORMAT_1 / "stopped.jsonl")
    )
    assert now == pytest.approx(then, rel=2e-3)


def test_a_format_1_model_keeps_its_codebooks(tmp_path):
    model = FORMAT_1 / "codebook/model.onnx"
    stored = summary_of(model.parent)
    assert inspect(model)["counted_bytes"] == stored["counted_bytes"]
    assert evaluate(model, FORMAT_1 / "data")["top1"] == stored["metrics"]["top1"]
    run_stage("calibrate", model, FORMAT_1 / "data", tmp_path)
    assert any("codewords" in layer for layer in inspect(tmp_path / "model.onnx")["layers"])


def test_a_format_1_sweep_still_resumes_and_is_reported(tmp_path):
    """Its first run is done, and its second has not begun."""
    sweep = shutil.copytree(FORMAT_1 / "sweep", tmp_path / "sweep")
    inputs = ["--model", FORMAT_1 / "float.onnx", "--data", FORMAT_1 / "data"]
    assert bitflock("resume", sweep, *inputs).stdout.count(" done ") == 2
    bitflock("report", FORMAT_1 / "sweep", "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(part in page for part in ("Error by layer", "Ranges", "Samples", "Time by worker"))
