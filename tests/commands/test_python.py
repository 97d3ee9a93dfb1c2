"""The Python package, on the program in build/."""

import copy
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bitflock

import maps
from boxes import small_cfg, write
from running import BUILD, wait_until
from support import (
    ROOT,
    SIZE,
    at_step,
    evaluate,
    logged_steps,
    outputs_in_onnxruntime,
    port,
    summary_of,
    weights_of,
    write_pictures,
)

SHORT = {"train.steps": 5, "data.mean": 0, "data.std": [1, 1, 1]}
CODEC = ROOT / "tests/fixtures/format-1/codec"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def module():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)]
    layers += [nn.BatchNorm2d(8), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, 3))


def test_a_run_returns_its_summary_and_says_where_it_is(model, data, tmp_path, capsys):
    first = bitflock.qat(model, data=data, workers=2, settings=SHORT | {"quant.per_channel": False})
    assert first == summary_of(tmp_path / "runs/qat-1")
    assert (first["steps"], first.model) == (5, tmp_path / "runs/qat-1/model.onnx")
    assert "per_channel: false" in (first.out / "recipe.yaml").read_text()
    printed = capsys.readouterr()
    assert (printed.out, "2 workers" in printed.err, "5/5" in printed.err) == ("", True, True)
    assert bitflock.qat(first, data, settings=SHORT).out == tmp_path / "runs/qat-2"
    assert bitflock.eval(first, data) == evaluate(first.model, data)
    assert pickle.loads(pickle.dumps(first)).out == first.out


def test_files_are_replaced_only_by_force(tmp_path):
    image = tmp_path / "image.png"
    image.write_text("mine")
    with pytest.raises(bitflock.Error, match="exists already"):
        bitflock.decode(CODEC / "model.onnx", CODEC / "stream.bfc", out=image)
    bitflock.decode(CODEC / "model.onnx", CODEC / "stream.bfc", out=image, force=True)
    (tmp_path / "predictions.json").write_text("mine")
    bitflock.predict(CODEC / "model.onnx", image, out=tmp_path, force=True)
    assert "bpp" in (tmp_path / "predictions.json").read_text()


def test_names_are_never_flags_settings_or_shell_words(model, data, tmp_path):
    shutil.copy(model, "seed=1")
    Path("-d $(touch x)").symlink_to(data)
    run = bitflock.calibrate("seed=1", "-d $(touch x)", out="--force", settings={"seed": 1})
    assert (run.out, run["status"]) == (tmp_path / "--force", "done")
    assert "\nseed: 1\n" in (run.out / "recipe.yaml").read_text()
    shutil.copy(next(data.glob("val/*/*")), "-a=b.png")
    written = bitflock.predict(run, "-a=b.png", out="-p") / "predictions.json"
    assert len(json.loads(written.read_text())["predictions"]) == 1
    assert not Path("x").exists()


def test_a_failure_has_the_programs_message_and_status(model, data):
    with pytest.raises(bitflock.Error, match=r"^unknown setting 'train.step'; did you") as raised:
        bitflock.qat(model, data, settings={"train.step": 1})
    assert pickle.loads(pickle.dumps(raised.value)).exit_status == 2
    assert list(Path("runs").iterdir()) == []
    with pytest.raises(bitflock.Error, match=r"^the loss") as raised:
        bitflock.train(model, data, settings={"train.lr": 1e30, "train.optimizer": "sgd"})
    assert raised.value.exit_status == 1
    with pytest.raises(bitflock.Error, match="must not be empty"):
        bitflock.qat(model, data, out="")
    with pytest.raises(TypeError, match=r"qat\(\) .* 'steps'"):
        bitflock.qat(model, data, steps=3)


def test_a_dry_run_estimates_and_writes_nothing(module, data, tmp_path):
    estimate = bitflock.qat(module, data, dry_run=True, settings=SHORT | {"data.size": SIZE})
    assert estimate["stages"][0]["steps"] == 5
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGINT), (os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)],
    ids=["interrupt", "terminal", "death"],
)
def test_a_run_stops_with_its_caller_and_resumes(model, data, tmp_path, send, number):
    call = f"qat({str(model)!r}, {str(data)!r}, out='run', settings={{'train.steps': 20}})"
    script = f"import bitflock; bitflock.{call}"
    variables = os.environ | {
        "PYTHONPATH": str(ROOT / "python"),
        "LD_PRELOAD": str(BUILD / "libfile_faults.so"),
        "FILE_FAULTS": str(write(tmp_path / "rule", at_step(3, "sleep", 1.5))),
    }
    with subprocess.Popen([sys.executable, "-c", script], env=variables, process_group=0) as caller:
        wait_until(lambda: logged_steps(tmp_path / "run") > 0)
        send(caller.pid, number)
    assert caller.returncode == -number  # as Python ends after a KeyboardInterrupt
    if number == signal.SIGKILL:
        wait_until(lambda: summary_of(tmp_path / "run")["status"] != "running")
    assert summary_of(tmp_path / "run")["status"] == "stopped"
    with pytest.raises(bitflock.Error, match="is stopped, not done"):
        bitflock.verify("run")
    assert bitflock.resume("run")["steps"] == 20


def test_a_module_is_exported_and_stays_as_it_was(module, data):
    torch = pytest.importorskip("torch")
    images = torch.rand(5, 3, SIZE, SIZE)
    with torch.no_grad():
        expected = copy.deepcopy(module).eval()(images).numpy()
    module[1].eval()
    module.kept = module[0](images)  # which deepcopy refuses
    before = copy.deepcopy(module.state_dict()), [layer.training for layer in module.modules()]
    run = bitflock.train(torch.nn.DataParallel(module), data, settings=SHORT | {"data.size": SIZE})
    torch.testing.assert_close(module.state_dict(), before[0], rtol=0, atol=0)
    assert [layer.training for layer in module.modules()] == before[1]

    (exported,) = run.out.glob("input-*.onnx")
    assert str(exported) in (run.out / "recipe.yaml").read_text()  # where resume looks
    (output,) = outputs_in_onnxruntime(exported, {"input": images.numpy()})
    np.testing.assert_allclose(output, expected, atol=1e-5)
    # The two normalizations began with equal weights.
    trained = weights_of(run.model)
    assert not np.array_equal(trained["1.weight"], trained["4.weight"])

    module[0].bias.data += 1
    with pytest.raises(bitflock.Error, match="already holds a run"):
        bitflock.train(module, data, out=run, example=images)
    assert list(run.out.glob("input-*")) == [exported]


def test_a_module_needs_a_size_that_fits(module, data):
    torch = pytest.importorskip("torch")
    with pytest.raises(bitflock.Error, match=r"give settings=\{'data.size'"):
        bitflock.qat(module, data)
    with pytest.raises(bitflock.Error, match=r"Sequential for an input of \[1, 5, 9, 9\]"):
        bitflock.qat(module, data, example=torch.zeros(1, 5, 9, 9))
    assert list(Path("runs").iterdir()) == []
    described = bitflock.inspect(module, settings={"data.size": (12, 20)})
    assert described["inputs"][0]["shape"] == ["N", 3, 12, 20]


def verified(run, *names, **tolerance):
    """Both have these metrics, and agree in them."""
    figures = bitflock.verify(run)
    assert figures["reported"] == run["metrics"]
    for name in ("images", *names):
        assert figures["onnxruntime"][name] == pytest.approx(run["metrics"][name], **tolerance)
    return figures["onnxruntime"]


def test_verify_runs_the_file_in_onnxruntime(model, data):
    settings = {"eval.split": "holdout", "eval.images": 3, "data.mean": 0.3}
    run = bitflock.calibrate(model, data, settings=settings)
    before = verified(run, "top1", "agreement", "sqnr", abs=0.5)
    assert before["images"] == 3

    # bitflock ignores a Dropout, and ONNX Runtime obeys its training mode.
    tampered = onnx.load(run.model)
    last = tampered.graph.node[-1]
    tampered.graph.node.append(helper.make_node("Dropout", ["whole", "share", "on"], last.output))
    last.output[0] = "whole"
    for name, value in {"share": np.float32(0.9), "on": np.bool_(True)}.items():
        tampered.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    onnx.save(tampered, run.model)
    compared = bitflock.eval(run, data, settings=settings | {"train.teacher": model})
    assert compared["sqnr"] == pytest.approx(run["metrics"]["sqnr"])
    assert bitflock.verify(run)["onnxruntime"]["sqnr"] < before["sqnr"] - 20

    tampered.ir_version = 99
    onnx.save(tampered, run.model)
    with pytest.raises(bitflock.Error, match=r"(?s)^onnxruntime cannot run .*IR version"):
        bitflock.verify(run)


def test_verify_takes_a_fixed_batch_and_a_tail(model, data, tmp_path):
    loaded = onnx.load(model)
    loaded.graph.node.append(helper.make_node("ArgMax", ["fc_out"], ["class"], axis=1, keepdims=0))
    loaded.graph.input[0].CopyFrom(port("x", [2, 3, SIZE, SIZE]))
    loaded.graph.output[0].CopyFrom(port("class", [2], onnx.TensorProto.INT64))
    del loaded.graph.value_info[:]
    onnx.save(loaded, "tail.onnx")
    run = bitflock.calibrate("tail.onnx", data)
    verified(run, "top1", "sqnr", abs=0.5)
    with pytest.raises(bitflock.Error, match=r"has no summary\.json"):
        bitflock.verify(data)
    os.remove("tail.onnx")
    moved = write_pictures(tmp_path / "moved/val", 4).parent
    figures = bitflock.verify(run, data=moved, settings={"eval.images": 3})["onnxruntime"]
    assert (figures["images"], "sqnr" in figures) == (3, False)


def test_verify_finds_the_float_model_of_a_recipe(data, tmp_path):
    stages = "stages: [train, codebook, {calibrate: {eval.images: 9}}]"
    recipe = write(tmp_path / "recipe.yaml", stages)
    settings = SHORT | {"train.batch": 8, "codebook.iterations": 2, "codebook.permute": False}
    run = bitflock.run(recipe, model="zoo:resnet20", data=data, settings=settings)
    assert verified(run, "sqnr", abs=0.5)["images"] == 9


def test_verify_scores_a_distilled_model(branching, data):
    first = bitflock.calibrate(branching, data, settings={"task": "distill"})
    verified(first, "sqnr", abs=0.5)
    verified(bitflock.qat(first, data, settings={"train.steps": 2}), "sqnr", abs=0.5)


def test_verify_scores_a_detector(box_data, tmp_path):
    cfg = write(tmp_path / "small.cfg", small_cfg(classes=5))
    run = bitflock.train(cfg, box_data, settings={"train.steps": 80, "train.lr": 0.01})
    assert verified(run, "ap50", "ap", rel=0.01)["ap50"] > 30


def test_verify_scores_a_segmenter(map_data, tmp_path):
    fresh = maps.save_segmenter(tmp_path / "fresh.onnx")
    run = bitflock.train(fresh, map_data, settings=SHORT | {"train.steps": 60, "train.lr": 0.03})
    assert verified(run, "miou", rel=0.001)["miou"] > 30


def test_a_codec_codes_reports_and_verifies(tmp_path):
    photos = write_pictures(tmp_path / "photos", 2, size=170)
    settings = {"train.steps": 0, "data.size": 64, "eval.split": "train"}
    run = bitflock.train(CODEC / "model.onnx", photos, settings=settings)
    assert "bpp" not in verified(run, "psnr", "ms_ssim", "estimated_bpp", rel=0.03)
    coded = bitflock.encode(run, CODEC / "decoded.png", out="a.bfc")
    assert bitflock.decode(run, coded, out="a.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in bitflock.report(run, out="page.html").read_text()
