"""The search for the cheapest good file."""

import json
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from running import Running, file_fault
from support import (
    CLASSES,
    PLAIN,
    bitflock,
    error_of,
    inspect,
    load_images,
    run_in_onnxruntime,
    run_stage,
    summary_of,
    write_pictures,
)

QUICK = ["train.steps=10", "prune.images=16", "quant.images=16"]


@pytest.fixture(scope="module")
def trained(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    run_stage("train", model, data, out, *PLAIN, "train.steps=60", "train.lr=0.01")
    return out / "model.onnx"


@pytest.fixture(scope="module")
def searched(trained, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("searched")
    run_stage("compress", trained, data, out, *QUICK)
    return out


def chosen_in(summary):
    (chosen,) = [one for one in summary["candidates"] if "chosen" in one]
    return chosen


def test_an_easy_task_gets_a_narrow_integer_file_that_is_as_accurate(searched, data):
    summary, files = summary_of(searched), sorted(data.glob("val/*/*"))
    answers = run_in_onnxruntime(searched / "model.onnx", load_images(files)).argmax(1)
    assert [CLASSES[answer] for answer in answers] == [file.parent.name for file in files]
    assert summary["metrics"]["top1"] == summary["baseline"]["top1"] == 100
    assert summary["macs"] <= summary["baseline_macs"] / 2
    assert inspect(searched / "model.onnx")["quantized"]
    good = [one for one in summary["candidates"] if one["means"] != "pruning" and one["spare"] >= 0]
    assert chosen_in(summary)["cost"] == min(one["cost"] for one in good)
    assert chosen_in(summary)["size_bytes"] == summary["size_bytes"]
    speedups = list(summary["expected_speedup"].values())
    assert min(speedups) - 0.01 <= 1 / chosen_in(summary)["cost"] <= max(speedups) + 0.01
    assert not list(searched.glob("best-so-far*"))


def test_the_chosen_recipe_gives_the_same_file_without_a_search(searched, tmp_path):
    bitflock("run", searched / "chosen.yaml", "--out", tmp_path)
    assert [one["stage"] for one in summary_of(tmp_path)["stages"]] == ["prune", "calibrate"]
    assert (tmp_path / "model.onnx").read_bytes() == (searched / "model.onnx").read_bytes()


def test_the_scored_images_decide_nothing(searched, trained, data, tmp_path):
    shutil.copytree(data / "train", tmp_path / "data/train")
    write_pictures(tmp_path / "data/val", 4, seed=9)
    summary = run_stage("compress", trained, tmp_path / "data", tmp_path / "run", *QUICK)
    assert summary["candidates"] == summary_of(searched)["candidates"]
    assert (tmp_path / "run/model.onnx").read_bytes() == (searched / "model.onnx").read_bytes()


def test_a_file_that_the_scored_images_prove_too_poor_fails_the_run(trained, data, tmp_path):
    shutil.copytree(data / "train", tmp_path / "data/train")
    # Without a tint, only the whole model gives these answers.
    pixels = np.random.default_rng(0).integers(0, 256, (200, 16, 16, 3), np.uint8)
    answers = run_in_onnxruntime(trained, (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32))
    for index, answer in enumerate(answers.argmax(1)):
        folder = tmp_path / "data/val" / CLASSES[answer]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).save(folder / f"{index}.png")
    words = ["--data", tmp_path / "data", "--out", tmp_path / "run", *QUICK]
    assert "on the scored images the drop is" in error_of("compress", trained, *words, status=1)
    assert [file.name for file in tmp_path.glob("run/*.onnx")] == ["best-so-far.onnx"]


def test_the_report_shows_the_candidates_and_the_widths(searched):
    page = (searched / "report.html").read_text()
    assert all(text in page for text in ("Candidates", "pruning to 0.5 and calibration", "Widths"))
    widths = json.loads((searched / "findings.json").read_text())["widths"]
    assert widths[0]["after"] < widths[0]["before"] == 16
    assert widths[-1]["after"] == widths[-1]["before"] == len(CLASSES)


def test_a_width_that_loses_too_much_is_not_chosen(trained, data, tmp_path):
    ruinous = ["train.steps=0", "prune.images=1", "prune.multiple=1", "compress.tries=6"]
    summary = run_stage("compress", trained, data, tmp_path, *QUICK, *ruinous)
    refused = [one["keep"] for one in summary["candidates"] if one.get("spare", -1) < 0]
    assert min(refused) < chosen_in(summary)["keep"]
    assert chosen_in(summary)["drop"] <= 1


def test_a_stopped_search_leaves_its_best_file(trained, data, tmp_path):
    fault = file_fault("*chosen.yaml.partial", "raise", signal.SIGKILL, nth=2)
    words = ["--data", data, "--out", tmp_path, *QUICK, "quant.target=litert"]
    with Running("compress", trained, *words, fault=fault) as run:
        assert run.finish() != 0
    assert inspect(tmp_path / "best-so-far.onnx")["quantized"]
    assert (tmp_path / "best-so-far.tflite").exists()
    bitflock("resume", tmp_path)
    assert [file.name for file in tmp_path.glob("*.tflite")] == ["model.tflite"]


def test_caps_are_kept(searched, trained, data, tmp_path):
    whole = summary_of(searched)["candidates"][0]
    for key, cap, share in (("macs", "max_macs", 0.8), ("size_bytes", "max_bytes", 0.9)):
        most = int(whole[key] * share)
        words = [*QUICK, f"compress.{cap}={most}"]
        assert run_stage("compress", trained, data, tmp_path / cap, *words)[key] <= most


@pytest.mark.parametrize(
    ("setting", "status", "cause"),
    [
        ("compress.max_macs=100", 2, "out of reach"),
        ("compress.max_bytes=500", 1, "compress.max_bytes=500 cannot be met"),
        ("prune.keep=0.5", 2, "used only by prune"),
        ("train.freeze=nothing", 2, "nothing"),
    ],
)
def test_what_cannot_be_had_is_named(setting, status, cause, trained, data, tmp_path):
    words = ["--data", data, "--out", tmp_path, *QUICK, setting]
    assert cause in error_of("compress", trained, *words, status=status)
    assert not (tmp_path / "model.onnx").exists()


def test_a_model_without_a_metric_is_held_to_the_guard(branching, data, tmp_path):
    words = [*QUICK, *PLAIN, "task=distill", "compress.tries=1"]
    assert run_stage("compress", branching, data, tmp_path, *words)["metrics"]["sqnr"] > 20


def test_it_follows_training_in_a_recipe(detector, box_data, tmp_path):
    (tmp_path / "recipe.yaml").write_text("stages: [train, compress, eval]\ncompress.tries: 1")
    words = ["--model", detector, "--data", box_data, *QUICK, "train.steps=2", "quant.max_drop=30"]
    command = ["run", tmp_path / "recipe.yaml", *words]
    assert json.loads(bitflock(*command, "--dry-run", "--json").stdout)["stages"][1]["steps"] == 2
    bitflock(*command, "--out", tmp_path / "run")
    bitflock("run", tmp_path / "run/chosen.yaml", "--out", tmp_path / "again")
    first, second = ((tmp_path / name / "model.onnx").read_bytes() for name in ("run", "again"))
    assert first == second
