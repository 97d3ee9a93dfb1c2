import errno
import json
import shutil
import signal

import pytest

from running import Running, file_fault, wait_until
from support import (
    PLAIN,
    at_step,
    attempt,
    bitflock,
    error_of,
    results_in,
    save_classifier,
    summary_of,
    write_pictures,
)

SETTINGS = ["train.steps=9", "train.batch=12", "train.slice=4", "checkpoint.steps=3"]


@pytest.fixture
def qat(model, data, tmp_path):
    """A command on inputs of its own, which a test may change."""
    shutil.copytree(data, tmp_path / "data")
    shutil.copy(model, tmp_path / "model.onnx")
    return ["qat", tmp_path / "model.onnx", "--data", tmp_path / "data", *SETTINGS, "--out"]


@pytest.fixture
def broken(qat, tmp_path):
    """A run that was killed in step 8."""
    error_of(*qat, tmp_path / "run", fault=at_step(8, "raise", signal.SIGKILL), status=1)
    return tmp_path / "run"


@pytest.fixture
def whole(qat, tmp_path):
    bitflock(*qat, tmp_path / "whole")
    return results_in(tmp_path / "whole")


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name[0] != "."]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_the_log_has_no_gaps_or_repeats(broken):
    with (broken / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "lo')
    assert "after step 6" in bitflock("resume", broken).stderr
    lines = (broken / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 10))


def test_a_finished_run_is_left_as_it_is_even_without_its_inputs(whole, tmp_path):
    shutil.rmtree(tmp_path / "data")
    before = contents(tmp_path / "whole")
    assert "is finished" in bitflock("resume", tmp_path / "whole", "--workers=2").stdout
    assert contents(tmp_path / "whole") == before


def test_the_checkpoint_before_a_damaged_one_is_used(broken, whole):
    _, newest = sorted(broken.glob("checkpoint/*.ckpt"))
    damaged = bytearray(newest.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    newest.write_bytes(damaged)
    messages = bitflock("resume", broken).stderr
    assert f"{newest}' is damaged" in messages
    assert "after step 3" in messages
    assert results_in(broken) == whole


def test_without_a_whole_checkpoint_nothing_is_touched(broken, tmp_path):
    for checkpoint in broken.glob("checkpoint/*.ckpt"):
        checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    before = contents(broken)
    assert "no checkpoint is whole" in error_of("resume", broken)
    assert contents(broken) == before
    assert "holds no checkpoint" in error_of("resume", tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()


def test_a_full_disk_costs_no_checkpoint(broken, whole):
    before = contents(broken / "checkpoint")
    full = file_fault("*.ckpt.partial", "fail", errno.ENOSPC)
    assert "No space left on device" in error_of("resume", broken, fault=full, status=1)
    assert contents(broken / "checkpoint") == before
    bitflock("resume", broken)
    assert results_in(broken) == whole


def change(what, folder):
    """Returns the words that the refusal must have."""
    image = folder / "data/train/red/005.png"
    match what:
        case "image":
            image.write_bytes(image.read_bytes()[:-1] + b"?")
            return "'train/red/005.png' was "
        case "lost image":
            image.unlink()
            return "'train/red/005.png' is gone"
        case "new image":
            shutil.copy(image, folder / "data/val/blue/new.png")
            return "'val/blue/new.png' is new"
        case "model":
            save_classifier(folder / "model.onnx", softmax=True)
            return "model.onnx' has changed"
    recipe = folder / "run/recipe.yaml"
    recipe.write_text(recipe.read_text().replace("steps: 9", "steps: 10"))
    return "train.steps was 9 and is 10"


@pytest.mark.parametrize("what", ["image", "lost image", "new image", "model", "recipe"])
def test_a_change_is_refused_by_name(what, broken, tmp_path):
    expected = change(what, tmp_path)
    before = contents(broken)
    assert expected in error_of("resume", broken, "--workers=2")
    assert contents(broken) == before


def test_a_run_and_its_inputs_may_move_and_its_limits_change(broken, whole, tmp_path):
    (tmp_path / "far").mkdir()
    for name in ("run", "data", "model.onnx"):
        (tmp_path / name).rename(tmp_path / "far" / name)
    run = tmp_path / "far/run"
    moved = ["--model", tmp_path / "far/model.onnx", "--data", tmp_path / "far/data"]
    assert "seed was 0 and is 1" in error_of("resume", run, *moved, "seed=1")
    bitflock("resume", run, *moved, "fleet.timeout=99", "checkpoint.steps=1")
    assert (run / "model.onnx").read_bytes() == whole["model.onnx"]


def test_starting_again_points_to_resume(qat, broken):
    assert f"'bitflock resume {broken}'" in error_of(*qat, broken)


def test_a_folder_is_locked_against_a_second_run(qat, tmp_path):
    out = tmp_path / "run"
    with Running(*qat, out, fault=at_step(2, "sleep", 1000)):
        # TensorBoard's event is the last that the first step writes.
        wait_until(lambda: any(b"train/loss" in f.read_bytes() for f in out.glob("tensorboard/*")))
        before = contents(out)
        assert "is locked" in error_of(*qat, out, "--force")
        assert "is locked" in error_of("resume", out)
        assert contents(out) == before
    bitflock("resume", out)
    assert summary_of(out)["status"] == "done"


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Too many to be tried before the work. A tenth is held out."""
    return write_pictures(tmp_path_factory.mktemp("many"), 1200)


def test_a_damaged_training_image_costs_no_work(many, model, tmp_path):
    data = shutil.copytree(many, tmp_path / "data")
    image = data / "green/601.png"
    whole_image = image.read_bytes()
    image.write_bytes(whole_image[:200])
    words = [*PLAIN, "train.epochs=1", "checkpoint.steps=1", "report.images=0"]
    failed = attempt("train", model, "--data", data, "--out", tmp_path / "failed", *words)
    assert failed.returncode == 2
    assert f"replaced or removed, 'bitflock resume {tmp_path}/failed' goes on" in failed.stderr
    steps = summary_of(tmp_path / "failed")["steps"]
    assert steps > 0

    def resumed(name, *settings):
        run = shutil.copytree(tmp_path / "failed", tmp_path / name)
        assert f"after step {steps}\n" in bitflock("resume", run, *settings).stderr
        return (run / "model.onnx").read_bytes(), (run / "skipped.txt").exists()

    skipped = resumed("skipped", "data.on_error=skip", "--workers=2")
    assert "601.png" in (tmp_path / "skipped/skipped.txt").read_text()
    image.unlink()
    assert resumed("removed") == skipped
    image.write_bytes(whole_image)
    assert resumed("replaced") != skipped
    assert not (tmp_path / "replaced/skipped.txt").exists()
    (data / "red/002.png").unlink()
    assert "has changed since the run began" in error_of("resume", tmp_path / "failed")


def test_a_sweep_goes_on_without_a_damaged_training_image(many, model, tmp_path):
    data = shutil.copytree(many, tmp_path / "data")
    (data / "green/601.png").write_bytes(b"")
    words = [*PLAIN, "train.epochs=1", "report.images=0", "--sweep", "seed=1,2"]
    assert "601.png" in error_of("train", model, "--data", data, "--out", tmp_path / "out", *words)
    (data / "green/601.png").unlink()
    assert bitflock("resume", tmp_path / "out").stdout.count(" done ") == 2
