"""Every stage, task and option belongs in CASES."""

import subprocess

import pytest

from support import PROGRAM, run_stage

# 43 images: the last batch of 20 has 3, and that of 21 has one. A batch of 2 is one slice.
STEPS = ["train.steps=4", "train.batch=20", "train.slice=3"]
CASES = {
    "train": ["train", *STEPS],
    "train-zoo-sgd": [
        "train",
        "train.steps=4",
        "train.batch=21",
        "train.slice=4",
        "train.optimizer=sgd",
    ],
    "train-one-slice": ["train", "train.steps=3", "train.batch=2"],
    "train-new-head": ["train", *STEPS, "train.head=new", "train.freeze=stem", "train.keep=best"],
    "calibrate-max": ["calibrate", "train.slice=3", "quant.calibrator=max", "quant.images=20"],
    "calibrate-mse": ["calibrate", "train.slice=2", "quant.images=33"],
    "calibrate-entropy": ["calibrate", "quant.calibrator=entropy", "quant.per_channel=false"],
    "calibrate-percentile": [
        "calibrate",
        "quant.calibrator=percentile",
        "quant.percentile=99",
        "eval.split=holdout",
    ],
    "qat": ["qat", *STEPS],
    "qat-labels-bfloat16": [
        "qat",
        *STEPS,
        "train.distill=0.5",
        "train.gradients=bfloat16",
        "train.optimizer=sgd",
    ],
    "qat-distill-simulated": [
        "qat",
        *STEPS,
        "task=distill",
        "quant.arithmetic=simulated",
        "quant.avoid_saturation=false",
        "train.keep=best",
    ],
}
FULL = [(1, 2), (2, 1), (2, 2), (3, 1), (3, 2), (5, 1), (5, 2)]
SHORT = [(2, 2), (3, 1), (5, 1)]


def results(case, model, data, out, *arguments):
    command, *settings = CASES[case]
    summary = run_stage(
        command, "zoo:resnet20" if "zoo" in case else model, data, out, *settings, *arguments
    )
    del summary["images_per_second"]
    files = ("model.onnx", "metrics.jsonl", "recipe.yaml")
    return {"summary": summary} | {name: (out / name).read_bytes() for name in files}


@pytest.mark.parametrize("case", CASES)
def test_results_do_not_depend_on_workers_or_threads(case, model, data, tmp_path):
    alone = results(case, model, data, tmp_path / "alone", "--threads=1")
    for workers, threads in FULL if case in ("train", "calibrate-mse", "qat") else SHORT:
        place = [f"--workers={workers}", f"--threads={threads}"]
        assert results(case, model, data, tmp_path / f"{workers}x{threads}", *place) == alone, place


@pytest.mark.parametrize("case", ["train", "train-zoo-sgd", "calibrate-mse", "qat"])
def test_another_seed_gives_other_bytes(case, model, data, tmp_path):
    first, second = (results(case, model, data, tmp_path / seed, f"seed={seed}") for seed in "01")
    assert first["model.onnx"] != second["model.onnx"]


def test_the_command_joins_a_job_that_mpirun_started(model, data, tmp_path):
    alone = results("qat", model, data, tmp_path / "alone")
    command = ["mpirun", "-n", "3", "--allow-run-as-root", "--oversubscribe"]
    command += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "plm", "isolated"]
    command += [PROGRAM, "qat", model, "--data", data, "--out", tmp_path / "job", *STEPS]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "3 workers" in result.stderr
    assert (tmp_path / "job/model.onnx").read_bytes() == alone["model.onnx"]
