"""One short case of each command, for `make check`."""

import re

import pytest
from PIL import Image

from support import ROOT, bitflock, evaluate, inspect, run_stage, summary_of

CODEC = ROOT / "tests/fixtures/format-1/codec/model.onnx"
COMMANDS = re.findall(r"^  (\w+) ", bitflock("--help").stdout, re.MULTILINE)


@pytest.fixture(scope="module")
def run(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    run_stage("qat", model, data, out, "train.steps=2", "--workers=2")
    return out


def test_qat_eval_and_inspect_agree(run, data):
    assert evaluate(run / "model.onnx", data)["top1"] == summary_of(run)["metrics"]["top1"]
    assert inspect(run / "model.onnx")["violations"] == []


def test_calibrate_stays_close(model, data, tmp_path):
    summary = run_stage("calibrate", model, data, tmp_path)
    assert summary["metrics"]["sqnr"] > 20
    assert inspect(tmp_path / "model.onnx")["quantized"]


def test_compress_quantizes(model, data, tmp_path):
    summary = run_stage("compress", model, data, tmp_path, "compress.tries=0", "quant.max_drop=20")
    assert summary["macs"] == summary["baseline_macs"] > 0
    assert inspect(tmp_path / "model.onnx")["quantized"]


def test_prune_meets_its_budget(model, data, tmp_path):
    summary = run_stage("prune", model, data, tmp_path, "train.steps=1", "prune.keep=0.8")
    assert 0 < summary["macs"] <= 0.8 * summary["baseline_macs"]


def test_train_and_codebook(model, data, tmp_path):
    assert run_stage("train", model, data, tmp_path / "a", "train.steps=2")["steps"] == 2
    settings = ["train.steps=1", "codebook.iterations=2"]
    assert run_stage("codebook", model, data, tmp_path / "b", *settings)["counted_bytes"] > 0


def test_run_repeats_a_run_and_resume_leaves_it(run, tmp_path):
    bitflock("run", run / "recipe.yaml", "--out", tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == (run / "model.onnx").read_bytes()
    assert "nothing to resume" in bitflock("resume", tmp_path).stdout


def test_predict_and_report(run, data, tmp_path):
    lines = bitflock("predict", run / "model.onnx", data / "val/red", "--out", tmp_path).stdout
    assert lines.count("%)") == 7
    bitflock("report", run, "--out", tmp_path / "page.html")
    assert "Error by layer" in (tmp_path / "page.html").read_text()


def test_encode_and_decode(data, tmp_path):
    bitflock("encode", CODEC, data / "val/red/002.png", "--out", tmp_path / "coded")
    bitflock("decode", CODEC, tmp_path / "coded", "--out", tmp_path / "decoded.png")
    assert Image.open(tmp_path / "decoded.png").size == (16, 16)


def test_doctor():
    assert "ok (an int8" in bitflock("doctor").stdout


def test_settings_lists_a_group():
    keys = re.findall(r"^  (\S+)", bitflock("settings", "quant").stdout, re.MULTILINE)
    assert "quant.target" in keys
    assert all(key.startswith("quant.") for key in keys)


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"settings", "completion"}))
def test_help_fits_a_screen_and_has_an_example(command):
    lines = bitflock(command, "--help").stdout.splitlines()
    assert len(lines) <= 36
    assert max(map(len, lines)) <= 100
    assert lines[lines.index("Example:") + 1].startswith(f"  bitflock {command} ")
