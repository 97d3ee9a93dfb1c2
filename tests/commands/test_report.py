"""report.html in Chromium, event files in TensorBoard, and the files behind both."""

import errno
import io
import json
import re
import shutil
import signal

import numpy as np
import onnx
import pytest
from PIL import Image
from selenium import webdriver
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from boxes import scenes, write, write_dataset
from running import Running, file_fault
from support import (
    PLAIN,
    ROOT,
    Net,
    bitflock,
    decibels,
    error_of,
    load_images,
    run_in_onnxruntime,
    run_stage,
    summary_of,
    write_pictures,
)

SCRIPT = "<script>alert(1)</script>"
FORMAT_1 = ROOT / "tests/fixtures/format-1"


def stored(run, name):
    return json.loads((run / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or pytest.skip("needs Chromium")
    for flag in ("headless", "no-sandbox", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


def visit(browser, page):
    """The page's text and headings, once it has loaded all that it shows from itself."""
    browser.get_log("performance")
    browser.get(page.as_uri())
    facts = browser.execute_script("""
        for (const folded of document.querySelectorAll('details')) folded.open = true;
        return {text: document.body.innerText, scripts: document.scripts.length,
                headings: [...document.querySelectorAll('h2')].map(h => h.innerText),
                widths: [...document.images].map(image => image.naturalWidth)};""")
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")}
    assert {url for url in urls if not url.startswith("data:")} == {page.as_uri()}
    assert (browser.get_log("browser"), facts["scripts"]) == ([], 0)
    assert all(facts["widths"])
    return facts["text"], set(facts["headings"])


@pytest.fixture(scope="module")
def run(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "<b>first"
    run_stage("qat", model, data, out, "train.steps=6", "train.slice=8", "--workers=2")
    return out


ALWAYS = {"Before and after", "Training", "Samples", "Time by worker", "What it was made from"}


def test_a_run_has_a_page(run, browser):
    text, headings = visit(browser, run / "report.html")
    assert headings == ALWAYS | {"Error by layer", "Ranges", "Where the time goes"}
    assert all(part in text for part in ("Verdict: top1", "float: ", "compressed: "))
    summary = summary_of(run)
    assert f"{summary['baseline']['top1']:.2f}\t{summary['metrics']['top1']:.2f}" in text
    assert all(part in text for part in ("<b>first", "worker 1 on", "block.conv"))


def test_a_class_name_stays_text(detector, browser, tmp_path):
    data = write_dataset(tmp_path / "data", train=scenes(8, 1), val=scenes(8, 2))
    write(data / "data.yaml", f"train: images/train\nval: images/val\nnames: ['{SCRIPT}', b, c]")
    run_stage("train", detector, data, tmp_path / "run", "train.steps=2", "train.head=new")
    text, headings = visit(browser, tmp_path / "run/report.html")
    assert SCRIPT in text
    assert headings == ALWAYS


def test_a_class_name_in_a_caption_and_a_layers_name_stay_text(browser, tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.classify(net.conv("x", 3, 4, "</svg>" + SCRIPT), 4))
    named = onnx.load(model)
    onnx.helper.set_model_props(
        named, net.metadata | {"bitflock.classes": json.dumps([SCRIPT + c for c in "abc"])}
    )
    onnx.save(named, model)
    run_stage(
        "calibrate", model, write_pictures(tmp_path / "data", 20, classes=["x"]), tmp_path / "run"
    )
    text, _ = visit(browser, tmp_path / "run/report.html")
    assert "</svg>" + SCRIPT in text
    assert all(SCRIPT + letter in text for letter in "abc")
    assert re.search(re.escape(SCRIPT) + r"[abc] \d+%", text)


def test_dense_and_codec_runs_have_pages(segmenter, browser, tmp_path):
    assert visit(browser, segmenter.parent / "report.html")[1] == ALWAYS
    photos = write_pictures(tmp_path / "photos", 4, size=70)
    words = ["train.steps=2", "data.size=64", "--sweep", "codec.lambda=0.003,0.013"]
    out = tmp_path / "sweep"
    bitflock("train", FORMAT_1 / "codec/model.onnx", "--data", photos, "--out", out, *words)
    assert visit(browser, next(out.glob("1-*/report.html")))[1] == ALWAYS | {"Rate and distortion"}
    bitflock("report", out, "--out", tmp_path / "both.html")
    text, headings = visit(browser, tmp_path / "both.html")
    assert {"Rate and distortion", "Results", "Settings that differ"} <= headings
    assert "codec.lambda\t0.003\t0.013" in text


def test_runs_are_compared_whether_old_or_unfinished(run, browser, tmp_path):
    runs = [run, FORMAT_1 / "run", FORMAT_1 / "stopped"]
    table = bitflock("report", *runs, "--out", tmp_path / "all.html").stdout.splitlines()
    for line, folder in zip(table[1:4], runs, strict=True):
        assert line.split()[:2] == [folder.name, summary_of(folder)["status"]]
    text, headings = visit(browser, tmp_path / "all.html")
    assert {"Results", "Settings that differ", "Training", "Error by layer"} <= headings
    assert f"{summary_of(run)['metrics']['top1']:.2f}" in text


def test_a_damaged_run_is_named(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for content in ("{", '{"ranges": [{"counts": "many"}]}', "[" * 10**5):
        (copy / "findings.json").write_text(content)
        assert str(copy) in error_of("report", copy, "--out", tmp_path / "page.html")
    assert "holds no run" in error_of("report", tmp_path, "--out", tmp_path / "page.html")


def test_errors_and_ranges_are_those_of_the_file_in_onnxruntime(data, tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.conv("x", 3, 4, "only"))
    plain = ["quant.rounding=nearest", "quant.equalize=false", "quant.correct_bias=false"]
    narrow = ["quant.calibrator=percentile", "quant.percentile=90", "quant.target=tensorrt"]
    run_stage(
        "calibrate", model, data, tmp_path / "run", *PLAIN, *plain, *narrow, "report.images=21"
    )
    found, images = stored(tmp_path / "run", "findings"), load_images(sorted(data.glob("val/*/*")))
    outputs = [run_in_onnxruntime(file, images) for file in (tmp_path / "run/model.onnx", model)]
    rounded, exact = outputs
    gains = (rounded * exact).sum((0, 2, 3)) / (rounded**2).sum((0, 2, 3))
    sqnr = decibels(rounded * gains[:, None, None], exact)
    assert found["layers"] == [{"name": "only", "sqnr": pytest.approx(sqnr, abs=0.1)}]
    (seen,) = found["ranges"]
    assert seen["clipped"] == pytest.approx(np.mean(images > seen["clip"][1] * 1.004), abs=0.005)
    assert seen["clipped"] > 0.05
    counts = np.histogram(np.clip(images, *seen["span"]), len(seen["counts"]), seen["span"])[0]
    assert np.abs(np.cumsum(counts - seen["counts"])).max() < 0.01 * images.size


def events_of(run):
    return EventAccumulator(str(run / "tensorboard"), {"scalars": 0, "images": 0}).Reload()


def assert_tracked(run):
    events = events_of(run)
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == [
        (line["step"], np.float32(line["loss"])) for line in log
    ]
    assert events.Scalars("after/top1")[-1].value == np.float32(summary_of(run)["metrics"]["top1"])
    assert len(events.Tags()["images"]) == 8
    (sample,) = events.Images("samples/01")
    assert Image.open(io.BytesIO(sample.encoded_image_string)).size == (sample.width, sample.height)


def test_tensorboard_reads_scalars_and_images(run):
    assert_tracked(run)


def test_a_resumed_run_has_each_step_once_and_records_both_commands(run, model, data, tmp_path):
    command = ["qat", model, "--data", data, "--out", tmp_path, "train.steps=6"]
    fault = file_fault("*/metrics.jsonl", "raise", signal.SIGKILL, nth=4)
    with Running(*command, "checkpoint.steps=2", fault=fault) as killed:
        assert killed.finish() == 1
    bitflock("resume", tmp_path, "--workers=3")
    assert_tracked(tmp_path)
    provenance = stored(tmp_path, "provenance")
    first, second = provenance["commands"]
    assert (len(first["workers"]), len(second["workers"])) == (1, 3)
    assert second["command"] == f"bitflock resume {tmp_path} --workers=3"
    assert bitflock("--version").stdout == f"bitflock {first['versions']['bitflock']}\n"
    assert provenance["inputs"] == stored(run, "provenance")["inputs"]


def test_the_datas_digest_follows_its_content_and_not_its_place(run, model, data, tmp_path):
    def digest(folder):
        return stored(folder, "provenance")["inputs"][1]["digest"]

    copy = shutil.copytree(data, tmp_path / "copy")
    run_stage("calibrate", model, copy, tmp_path / "same")
    shutil.copy(copy / "train/red/002.png", copy / "train/red/005.png")
    run_stage("calibrate", model, copy, tmp_path / "other")
    assert digest(run) == digest(tmp_path / "same") != digest(tmp_path / "other")


@pytest.mark.parametrize("file", ["*/tensorboard/*", "*/findings.json*", "*/report.html*"])
def test_a_failure_to_tell_of_a_run_does_not_stop_it(file, run, model, data, tmp_path):
    command = ["qat", model, "--data", data, "--out", tmp_path, "train.steps=6", "train.slice=8"]
    with Running(*command, fault=file_fault(file, "fail", errno.ENOSPC)) as troubled:
        assert troubled.finish() == 0
        assert troubled.messages().count("No space left") == 1
    assert (tmp_path / "model.onnx").read_bytes() == (run / "model.onnx").read_bytes()
