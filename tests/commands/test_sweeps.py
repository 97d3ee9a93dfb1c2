import json
import shutil
import signal

import pytest

from running import Running, file_fault
from support import PLAIN, attempt, bitflock, error_of, results_in, run_stage, summary_of

SWEEP = ["train.steps=3", "--sweep", "seed=1,2", "--sweep", "data.augment=[],[crop,flip]"]


def runs_in(out):
    return json.loads((out / "sweep.json").read_text())["runs"]


def all_results(out):
    return [results_in(out / run["folder"]) for run in runs_in(out)]


@pytest.fixture(scope="module")
def swept(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    table = bitflock("train", model, "--data", data, "--out", out, *SWEEP).stdout
    assert [line.split()[:2] for line in table.splitlines()[1:5]] == [
        [run["folder"], "done"] for run in runs_in(out)
    ]
    return out


def test_each_run_of_a_sweep_is_that_of_its_own_command(swept, model, data, tmp_path):
    assert len({results["model.onnx"] for results in all_results(swept)}) == 4
    third = runs_in(swept)[2]
    assert third["settings"] == {"seed": "2", "data.augment": "[]"}
    run_stage("train", model, data, tmp_path, "train.steps=3", "seed=2", "data.augment=[]")
    assert results_in(swept / third["folder"]) == results_in(tmp_path)
    assert "Settings that differ" in (swept / "report.html").read_text()


@pytest.mark.parametrize("retries", [0, 1])
def test_a_killed_sweep_goes_on_to_the_same_bytes(retries, swept, model, data, tmp_path):
    command = ["train", model, "--data", data, "--out", tmp_path, *SWEEP, "--workers=2"]
    fault = file_fault("*/2-*/checkpoint/*.ckpt.partial", "raise", signal.SIGKILL, nth=3)
    with Running(*command, "checkpoint.steps=1", f"--retries={retries}", fault=fault) as run:
        assert run.finish() == 1 - retries
        messages = run.messages()
    assert "killed by signal 9" in messages
    if not retries:
        assert f"bitflock resume {tmp_path} " in messages
        assert summary_of(tmp_path / runs_in(tmp_path)[1]["folder"])["status"] == "failed"
        assert "continue it with" in error_of(*command)
        bitflock("resume", tmp_path, "--workers=3")
    models = [[run["model.onnx"] for run in all_results(out)] for out in (tmp_path, swept)]
    assert models[0] == models[1]


def test_a_run_that_diverges_does_not_end_the_sweep(model, data, tmp_path):
    rates = ["train.steps=6", "train.optimizer=sgd", "--sweep", "train.lr=1e30,0.01"]
    result = attempt("train", model, "--data", data, "--out", tmp_path, *rates, "--workers=2")
    assert result.returncode == 1
    assert "diverged in 1-train.lr=1e30" in result.stderr
    assert [run["status"] for run in runs_in(tmp_path)] == ["failed", "done"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--sweep", "sead=1,2"], "did you mean 'seed'"),
        (["--sweep", "train.freeze=stem,nope"], "in run 2-train.freeze=nope"),
    ],
)
def test_a_mistake_in_any_run_is_refused_before_the_first(words, expected, model, data, tmp_path):
    assert expected in error_of("train", model, "--data", data, "--out", tmp_path / "out", *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_sweep_is_not_resumed_on_other_images(has_digests, model, data, tmp_path):
    data, out = shutil.copytree(data, tmp_path / "data"), tmp_path / "out"
    command = ["train", model, "--data", data, "--out", out, *PLAIN, "train.steps=1"]
    between = file_fault("*/sweep.json.partial", "raise", signal.SIGKILL, nth=2)
    error_of(*command, "--sweep", "seed=1,2", fault=between, status=1)
    if not has_digests:
        plan = json.loads((out / "sweep.json").read_text())
        for run in plan["runs"]:
            del run["inputs"]
        (out / "sweep.json").write_text(json.dumps(plan))
    (data / "train/red/005.png").rename(tmp_path / "aside.png")
    assert "since the sweep began: 'train/red/005.png' is gone" in error_of("resume", out)
    (tmp_path / "aside.png").rename(data / "train/red/005.png")
    assert bitflock("resume", out).stdout.count(" done ") == 2
