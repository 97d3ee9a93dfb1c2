"""What users of other tools have reported from runs on several workers."""

import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from running import Running, file_fault
from support import (
    PLAIN,
    SIZE,
    Net,
    at_step,
    bitflock,
    error_of,
    evaluate,
    results_in,
    run_stage,
    weights_of,
    write_pictures,
)


def same_results(counts, command, model, data, folder, *settings):
    results = []
    for workers in counts:
        run_stage(command, model, data, folder / str(workers), f"--workers={workers}", *settings)
        results.append(results_in(folder / str(workers)))
    assert results == [results[0]] * len(counts)
    return results[0]


def with_training_images(count, data, folder):
    shutil.copytree(data / "val", folder / "data/val")
    return write_pictures(folder / "data/train", count).parent


def test_no_worker_runs_out_of_batches_early(model, data, tmp_path):
    """pytorch/pytorch#33148"""
    data = with_training_images(17, data, tmp_path)
    settings = ["train.batch=8", "train.slice=2", "train.epochs=2"]
    result = same_results([1, 2, 3, 5], "train", model, data, tmp_path, *settings)
    assert result["summary"]["steps"] == 6


def test_validation_may_outlast_the_timeout(model, data, tmp_path):
    """horovod/horovod#403"""
    settings = ["train.epochs=2", "train.batch=16", "train.keep=best", "fleet.timeout=2"]
    run_stage("train", model, data, tmp_path / "alone", *settings)
    # Each worker reads this image to recognise the data, and one to check it and to score it.
    slow = file_fault("*/val/red/020.png", "sleep", 3)
    place = ["--data", data, "--out", tmp_path / "slow", "--workers=3"]
    with Running("train", model, *place, *settings, fault=slow) as run:
        assert run.finish() == 0, run.messages()
    assert results_in(tmp_path / "slow") == results_in(tmp_path / "alone")


def test_batch_norm_needs_no_sample_on_every_worker(model, data, tmp_path):
    """pytorch/pytorch#36530"""
    same_results([1, 4], "train", model, data, tmp_path, "train.batch=2", "train.steps=3")
    before, after = weights_of(model), weights_of(tmp_path / "4/model.onnx")
    assert not np.array_equal(before["stem.norm.mean"], after["stem.norm.mean"])


def test_a_worker_may_load_for_three_timeouts(model, data, tmp_path):
    """ultralytics/yolov5#4400. test_faults.py has its frozen and killed workers."""
    slow = file_fault("*.png", "sleep", 15, worker=1, nth=1)
    place = ["--data", data, "--out", tmp_path, "--workers=3"]
    with Running("train", model, *place, "train.steps=2", "fleet.timeout=5", fault=slow) as run:
        assert run.finish() == 0, run.messages()
        assert run.messages().count("warning: worker 1 on ") == 1


def test_augmentation_does_not_depend_on_the_workers(model, data, tmp_path):
    """ultralytics/ultralytics#978, on a classifier"""
    settings = ["train.steps=20", "train.batch=12", "train.slice=3"]
    augmented = same_results(
        [1, 2, 4], "train", model, data, tmp_path, *settings, "data.augment=[crop,flip]"
    )
    plain = same_results([1], "train", model, data, tmp_path / "p", *settings, "data.augment=[]")
    assert augmented["metrics.jsonl"] != plain["metrics.jsonl"]


@pytest.mark.parametrize("method", ["max", "percentile", "entropy", "mse"])
def test_an_outlier_on_one_worker_sets_the_ranges_of_all(method, model, data, tmp_path):
    """openvinotoolkit/nncf#431"""
    data = with_training_images(32, data, tmp_path)
    Image.new("RGB", (SIZE, SIZE), "white").save(data / "train/red/outlier.png")
    settings = [f"quant.calibrator={method}", "train.slice=4"]
    same_results([1, 2, 4], "calibrate", model, data, tmp_path, *settings)


@pytest.mark.parametrize("workers", [1, 3, 4, 11])
def test_no_image_is_scored_twice(workers, tmp_path):
    """pytorch/pytorch#25162"""
    net = Net()
    brightest = net.save(
        tmp_path / "m.onnx", net.node("Flatten", net.node("GlobalAveragePool", "x"))
    )
    for index, label in enumerate("0120120" + "000"):
        path = tmp_path / "data/val" / label / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        colour = ["red", "lime", "blue"][int(label) if index < 7 else 1]
        Image.new("RGB", (SIZE, SIZE), colour).save(path)
    flags = [f"--workers={workers}", "train.slice=1", *PLAIN]
    metrics = evaluate(brightest, tmp_path / "data", *flags)
    assert (metrics["images"], metrics["top1"]) == (10, 70)


def test_qat_killed_mid_epoch_on_two_workers_resumes_on_three(model, data, tmp_path):
    """ultralytics/yolov5#409"""
    settings = ["train.epochs=3", "train.batch=8", "train.slice=2", "checkpoint.steps=4"]
    place = ["--data", data, "--out", tmp_path / "broken", "--workers=2"]
    error_of("qat", model, *place, *settings, fault=at_step(10, "raise", signal.SIGKILL), status=1)
    assert "after step 8" in bitflock("resume", tmp_path / "broken", "--workers=3").stderr
    whole = same_results([1], "qat", model, data, tmp_path, *settings)
    assert results_in(tmp_path / "broken") == whole


def test_words_that_mean_something_to_mpirun_stay_text(model, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ":").symlink_to(data)
    for out in ("--mca", "-n 5 ; $(touch x) 'a\"b"):
        bitflock("calibrate", model, "--data", ":", "--out", out, "--workers=2")
        assert (tmp_path / out / "model.onnx").exists()
