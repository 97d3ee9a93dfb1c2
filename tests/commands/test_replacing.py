"""Nothing is replaced without --force, and not even then before its successor is whole."""

import errno
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from running import Running, file_fault
from support import (
    PLAIN,
    ROOT,
    at_step,
    attempt,
    bitflock,
    error_of,
    results_in,
    run_stage,
    summary_of,
)

FORMAT_1 = ROOT / "tests/fixtures/format-1"
CODEC = FORMAT_1 / "codec/model.onnx"
DIVERGING = ["train.optimizer=sgd", "train.lr=1e30"]


def contents(folder, but="next.partial"):
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {
        str(file): (folder / file).read_bytes()
        for file in files
        if but not in file.parts and file.name != ".bitflock-lock"
    }


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}")
    return contents(folder)


@pytest.fixture(scope="module")
def first_run(model, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    (folder / "recipe.yaml").write_text("stages: [train: {train.steps: 1}, calibrate, eval]")
    words = ["--model", model, "--data", data, *PLAIN, "quant.target=tidl"]
    bitflock("run", folder / "recipe.yaml", *words, "--out", folder / "run")
    return folder / "run"


@pytest.fixture
def finished(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "run")


@pytest.fixture
def train(model, data):
    return ["train", model, "--data", data, *PLAIN, "train.steps=4", "--out"]


def test_a_users_folder_is_no_run_and_loses_only_what_was_named(train, tmp_path):
    others = fill(tmp_path, "stages/1-train.onnx", "stages/2-mine.onnx", "checkpoint/notes.txt")
    before = fill(tmp_path, "model.onnx", "summary.json", "recipe.yaml.partial")
    message = error_of(*train, tmp_path)
    assert "is no run's folder" in message
    assert "'summary.json', 'model.onnx', 'recipe.yaml.partial';" in message
    assert contents(tmp_path) == before
    error_of(*train, tmp_path, *DIVERGING, "--force", status=1)
    assert contents(tmp_path) == before
    bitflock(*train, tmp_path, "--force")
    assert summary_of(tmp_path)["status"] == "done"
    assert contents(tmp_path).items() >= others.items()


def test_a_forced_run_that_fails_leaves_the_old_one_whole(train, finished):
    before = contents(finished)
    result = attempt(*train, finished, *DIVERGING, "--force")
    assert result.returncode == 1
    assert f"has no result, and its files are in '{finished}/next.partial'" in result.stderr
    assert contents(finished) == before
    assert summary_of(finished / "next.partial")["status"] == "failed"
    assert not list(finished.glob("next.partial/model*"))


@pytest.mark.parametrize(
    "fault",
    [
        at_step(2, "raise", signal.SIGTERM),
        file_fault("*/.cleared.partial", "raise", signal.SIGKILL),
    ],
)
def test_a_forced_run_takes_the_old_ones_place_when_it_is_resumed(fault, train, finished, tmp_path):
    before = contents(finished)
    with Running(*train, finished, "--force", fault=fault) as run:
        assert run.finish() != 0
    assert contents(finished) == before or summary_of(finished / "next.partial")["status"] == "done"
    assert f"'bitflock resume {finished}'" in error_of(*train, finished)
    bitflock("resume", finished, "--workers=2")
    bitflock(*train, tmp_path / "plain")
    assert results_in(finished) == results_in(tmp_path / "plain")
    assert {path.name for path in finished.glob("[m-s]*")} == {
        path.name for path in (tmp_path / "plain").glob("[m-s]*")
    }


def test_a_forced_sweep_keeps_the_old_one_until_all_its_runs_are_done(train, tmp_path):
    sweep = [*train, tmp_path, "--sweep", "seed=1,2"]
    bitflock(*sweep)
    before = contents(tmp_path)
    fault = file_fault("*/2-*/metrics.jsonl", "raise", signal.SIGTERM, nth=2)
    with Running(*sweep, "train.lr=0.01", "--force", fault=fault) as run:
        assert run.finish() == 128 + signal.SIGTERM
    assert contents(tmp_path) == before
    assert bitflock("resume", tmp_path).stdout.endswith(f"wrote {tmp_path}/report.html\n")
    assert not (tmp_path / "next.partial").exists()
    for name in ("1-seed=1", "2-seed=2"):
        assert "lr: 0.01\n" in (tmp_path / name / "recipe.yaml").read_text()
        assert contents(tmp_path)[f"{name}/model.onnx"] != before[f"{name}/model.onnx"]


def test_a_deleted_model_is_written_again(finished):
    before = contents(finished)
    for file in finished.glob("model.*"):
        file.unlink()
    assert f"wrote {finished}/model.onnx\n" in bitflock("resume", finished).stdout
    assert contents(finished) == before


@pytest.mark.parametrize("stages", ["[calibrate]", "[calibrate, eval]"])
def test_a_deleted_model_is_made_again_from_the_checkpoint(stages, model, data, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"stages: {stages}")
    run = tmp_path / "run"
    bitflock(
        "run", tmp_path / "recipe.yaml", "--model", model, "--data", data, "--out", run, *PLAIN
    )
    before = results_in(run)
    (run / "model.onnx").unlink()
    (run / "checkpoint/result").unlink()
    bitflock("resume", run)
    assert results_in(run) == before
    (run / "model.onnx").unlink()
    shutil.rmtree(run / "checkpoint")
    assert "has lost its model and its checkpoints" in error_of("resume", run)


def test_a_run_that_fails_at_its_very_end_leaves_no_model(model, data, tmp_path):
    command = ["calibrate", model, "--data", data, "--out", tmp_path, "quant.target=tidl", *PLAIN]
    full = file_fault("*/model.tidl.json.partial", "fail", errno.ENOSPC)
    error_of(*command, fault=full, status=1)
    assert not list(tmp_path.glob("model*"))
    assert "No space left" in summary_of(tmp_path)["error"]
    bitflock("resume", tmp_path)
    assert "error" not in summary_of(tmp_path)
    assert len(list(tmp_path.glob("model*"))) == 4


def test_the_report_of_a_diverged_run_leads_with_the_cause(train, tmp_path):
    cause = error_of(*train, tmp_path, *DIVERGING, "--workers=2", status=1).strip()
    assert (summary_of(tmp_path)["status"], summary_of(tmp_path)["error"]) == ("failed", cause)
    first_section = (tmp_path / "report.html").read_text().split("<section>")[1]
    assert cause.replace("'", "&#39;") in first_section
    assert list(tmp_path.glob("checkpoint/*.ckpt"))
    assert not (tmp_path / "model.onnx").exists()


def test_encode_and_decode_replace_a_file_only_by_force_and_an_input_never(tmp_path):
    photo, stream = tmp_path / "cat.png", tmp_path / "cat.bfc"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).save(photo)
    bitflock("encode", CODEC, photo, "--out", stream)
    shutil.copy(stream, tmp_path / "dog.png.partial")
    before = fill(tmp_path, "other.onnx")
    assert "--force" in error_of("decode", CODEC, stream, "--out", photo)
    assert "--force" in error_of("encode", CODEC, photo, "--out", tmp_path / "other.onnx")
    assert "overwrite the input" in error_of("encode", CODEC, photo, "--out", photo, "--force")
    onto_itself = [tmp_path / "dog.png.partial", "--out", tmp_path / "dog.png", "--force"]
    assert "overwrite the input" in error_of("decode", CODEC, *onto_itself)
    assert contents(tmp_path) == before
    bitflock("decode", CODEC, stream, "--out", photo, "--force")
    assert photo.read_bytes() != before["cat.png"]


def test_report_replaces_only_its_own_unchanged_page(tmp_path):
    page = tmp_path / "page.html"
    command = ["report", FORMAT_1 / "run", "--out", page]
    bitflock(*command)
    bitflock(*command)
    page.write_text(edited := page.read_text().replace("<body>", "<body>My notes"))
    assert "--force" in error_of(*command)
    assert page.read_text() == edited
    bitflock(*command, "--force")
    assert "My notes" not in page.read_text()


def test_a_run_does_not_replace_any_of_its_inputs(model, data, tmp_path):
    run_stage("train", model, data, tmp_path, *PLAIN, "train.steps=1")
    waiting = tmp_path / "next.partial/stages/1-train.onnx"
    waiting.parent.mkdir(parents=True)
    shutil.copy(model, waiting)
    for teacher in (tmp_path / "model.onnx", waiting):
        words = ["--data", data, "--out", tmp_path, f"train.teacher={teacher}", "--force"]
        assert "overwrite the input" in error_of("qat", model, *words, *PLAIN)
    assert summary_of(tmp_path)["command"] == "train"
