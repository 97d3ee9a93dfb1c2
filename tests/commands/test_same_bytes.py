"""Every stage, task and option belongs in CASES."""

import errno
import functools
import shutil
import signal

import numpy as np
import onnxruntime
import pytest

import queries
import yolos
from running import Running, file_fault
from support import (
    Net,
    bitflock,
    load_images,
    results_in,
    save_attention,
    save_faint_channel,
    save_inverted_residuals,
    save_lopsided,
    summary_of,
    under_mpirun,
    write_pictures,
)
from swatches import save_colour_model, write_swatches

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
    "train-wide": ["train", *STEPS],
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
    "calibrate-many-photos": ["calibrate"],
    "qat": ["qat", *STEPS],
    "qat-damaged": ["qat", *STEPS, "data.on_error=skip", "report.images=3"],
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
    "train-bfloat16": ["train", *STEPS, "train.precision=bfloat16"],
    "qat-int8-bfloat16-teacher": [
        "qat",
        *STEPS,
        "train.gradients=int8",
        "train.precision=bfloat16",
    ],
    "qat-wide-photos": ["qat", *STEPS, "train.slice=7", "data.cache=1"],
    "calibrate-corrected": [
        "calibrate",
        "train.slice=3",
        "quant.equalize=true",
        "quant.correct_bias=true",
        "quant.rounding=compensated",
        "quant.target=openvino",
    ],
    "calibrate-learned": [
        "calibrate",
        "train.slice=5",
        "quant.weight_bits=4",
        "quant.rounding=learned",
        "quant.rounding_steps=5",
    ],
    "calibrate-max-drop": [
        "calibrate",
        "quant.weight_bits=2",
        "quant.activation_bits=2",
        "quant.max_drop=0",
    ],
    "calibrate-rescued": ["calibrate", "data.normalize=unit", "train.slice=3"],
    "qat-rescued": ["qat", *STEPS, "data.normalize=unit", "quant.judge_images=11"],
    "calibrate-swatches": ["calibrate", "train.slice=5"],
    "qat-planned": [
        "qat",
        "train.steps=4",
        "train.batch=5",
        "train.slice=2",
        "task=distill",
        "eval.images=4",
    ],
    "qat-attention": ["qat", *STEPS, "task=distill"],
    "qat-litert": ["qat", *STEPS, "quant.target=litert", "quant.io=int8", "quant.layers=[fc=a16]"],
    "qat-litert-gates": ["qat", *STEPS, "quant.target=litert", "task=distill", "quant.guard=false"],
    "qat-qnn": ["qat", *STEPS, "quant.target=qnn", "quant.layers=[depthwise=a16]"],
    "qat-tidl": [
        "qat",
        *STEPS,
        "quant.target=tidl",
        "quant.chip=am68a",
        "quant.layers=[fc=a16]",
    ],
    "qat-tensorrt-live": [
        "qat",
        *STEPS,
        "quant.target=tensorrt",
        "quant.layers=[fc=float]",
        "quant.batch_norm=live",
        "train.keep=best",
    ],
    "qat-arrays-4-bits": ["qat", *STEPS, "quant.weight_bits=4", "quant.activation_bits=4"],
    "prune": [
        "prune",
        *STEPS,
        "train.steps=10",
        "prune.keep=0.7",
        "prune.multiple=2",
        "prune.images=11",
    ],
    # Under a cap, it goes through every means.
    "compress": ["compress", *STEPS, "compress.max_macs=200000", "prune.images=11"],
    "codebook": ["codebook", *STEPS, "codebook.blocks=large", "codebook.layer_steps=3"],
    "codebook-wide-budget": [
        "codebook",
        *STEPS,
        "codebook.size=300kB",
        "codebook.iterations=3",
        "codebook.error=weights",
        "codebook.clustering=plain",
        "train.batch_norm=restore",
        "train.distill=0.5",
        "train.keep=best",
    ],
    "codebook-recipe": ["run", *STEPS, "codebook.layers=[block=d18k8]", "codebook.images=9"],
    "codec-zoo-plateau": [
        "train",
        *STEPS,
        "codec.widths=[6,8]",
        "data.size=64",
        "data.augment=[crop,flip,color]",
        "train.schedule=plateau",
        "train.judge_steps=1",
        "train.patience=1",
        "train.stop_patience=3",
        "train.lr=0.1",
        "eval.images=4",
    ],
    "codec-zoo-ssim": [
        "train",
        "train.steps=3",
        "train.batch=3",
        "train.precision=float32",
        "codec.widths=[4,4]",
        "codec.metric=ms-ssim",
        "data.size=192",
        "eval.images=4",
    ],
    "recipe": ["run", *STEPS],
    "detect": ["train", *STEPS, "train.steps=20", "train.batch=8"],
    "detect-tiles-balanced": [
        "train",
        *STEPS,
        "detect.tile=48",
        "train.sampling=balanced",
        "train.head=new",
        "train.keep=best",
        "data.augment=[mosaic,affine,turn,vflip]",
        "data.rotation=20",
        "eval.images=4",
    ],
    "detect-folded": ["train", *STEPS, "eval.images=4"],
    "detect-recipe": ["run", *STEPS, "train.distill=0.5", "train.precision=bfloat16"],
    "yolo-segment": ["train", *STEPS, "eval.images=3"],
    "yolo-pose": ["train", *STEPS, "eval.images=3"],
    "yolo-obb": ["train", *STEPS, "detect.tile=48", "eval.images=3"],
    "yolo-end-to-end": ["train", *STEPS, "data.size=96", "eval.images=3"],
    "detect-queries": ["qat", *STEPS, "data.normalize=unit", "eval.images=3"],
    # A third of the masks are ignored whole, and so are some slices of one or two.
    "dense-recipe": [
        "run",
        *STEPS,
        "train.slice=1",
        "train.distill=0.5",
        "quant.target=tidl",
        "dense.class_balance=0.5",
        "train.keep=best",
    ],
    "dense-zoo-adapted": [
        "train",
        "train.steps=3",
        "train.batch=6",
        "train.slice=2",
        "dense.weighting=adapted",
        "eval.images=3",
    ],
}
FULL = [(1, 2), (2, 1), (2, 2), (3, 1), (3, 2), (5, 1), (5, 2)]
SHORT = [(2, 2), (5, 1)]  # three workers have their turn in the test of resuming


def wide_model(path):
    """Its gradients are large enough to travel apart."""
    net = Net()
    x = net.node("Relu", net.conv("x", 3, 256, "stem", stride=4))
    x = net.conv(net.conv(x, 256, 256, "first", stride=2), 256, 256, "second")
    return net.save(path, net.classify(x, 256))


def folded(model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model, options)
    return path


def photos(folder, count):
    """They are large enough to be decoded reduced."""
    return folder if folder.exists() else write_pictures(folder, count, size=90, suffix="jpg")


@pytest.fixture(scope="module")
def yolo_inputs(tmp_path_factory):
    @functools.cache
    def inputs_for(kind):
        folder, task = tmp_path_factory.mktemp(kind), kind.replace("end-to-end", "detect")
        splits = {"train": yolos.shapes(task, 23, 1), "val": yolos.shapes(task, 3, 2)}
        name, options = yolos.EXPORTS[task]
        return yolos.export(name, folder, **options), yolos.write_shapes(
            folder / "data", task, **splits
        )

    return inputs_for


@pytest.fixture
def inputs(case, request):
    """The model and the data."""
    if case.startswith("yolo"):
        return request.getfixturevalue("yolo_inputs")(case.removeprefix("yolo-"))
    by_task = {"detect": ("detector", "box_data"), "dense": ("segmenter", "map_data")}
    names = by_task.get(case.split("-")[0], ("model", "data"))
    return [request.getfixturevalue(name) for name in names]


def command_of(case, model, data, out):
    command, *settings = CASES[case]
    if "wide" in case:
        model = wide_model(out.parent / "wide.onnx")
    if "rescued" in case:
        model = save_lopsided(out.parent / "lopsided.onnx")
    if "planned" in case:  # by the table of costs, and then repaired
        model = save_inverted_residuals(out.parent / "planned.onnx", outlier=3000)
    if "gates" in case:
        model = save_faint_channel(out.parent / "faint.onnx")
    if "attention" in case:
        model = save_attention(out.parent / "attention.onnx")
    if "queries" in case:
        model = queries.export("rtdetr-picked", out.parent / "queries.onnx")
    if "swatches" in case:  # the labels choose the normalization
        model = save_colour_model(out.parent / "colours.onnx", "signed", "bgr")
        data = write_swatches(out.parent / "swatches", 9)
    if "folded" in case:
        model = folded(model, out.parent / "folded.onnx")
    if "photos" in case:
        data = photos(out.parent / "photos", 140 if "many" in case else 43)
    if "damaged" in case:
        data = shutil.copytree(data, out.parent / "damaged", dirs_exist_ok=True)
        for split in ("train", "val"):
            (data / split / "red/half.png").write_bytes(
                (data / "val/red/002.png").read_bytes()[:99]
            )
    if "arrays" in case:
        files = sorted(data.glob("train/*/*"))
        data = out.parent / "arrays.npz"
        if not data.exists():
            np.savez(data, x=load_images(files), labels=np.arange(len(files)) % 3)
    by_task = {"dense": "zoo:deeplabv3lite", "codec": "zoo:mbt2018"}
    built_in = by_task.get(case.split("-")[0], "zoo:resnet20")
    source = [built_in if "zoo" in case else model]
    if command == "run":
        recipe = out.with_suffix(".yaml")
        stages = "codebook, qat" if "codebook" in case else "train, eval, calibrate, qat, eval"
        recipe.write_text(f"stages: [{stages}]")
        source = [recipe, "--model", model]
    return [command, *source, "--data", data, "--out", out, *settings, "checkpoint.steps=2"]


def results(case, model, data, out, *arguments):
    bitflock(*command_of(case, model, data, out), *arguments)
    return results_in(out)


@pytest.mark.parametrize("case", CASES)
def test_results_do_not_depend_on_workers_or_threads(case, inputs, tmp_path):
    alone = results(case, *inputs, tmp_path / "alone", "--threads=1")
    for workers, threads in FULL if case in ("train", "calibrate-mse", "qat") else SHORT:
        place = [f"--workers={workers}", f"--threads={threads}"]
        assert results(case, *inputs, tmp_path / f"{workers}x{threads}", *place) == alone, place


@pytest.mark.parametrize("case", CASES)
def test_results_on_gpus_do_not_depend_on_workers(case, inputs, gpu, tmp_path):
    alone = results(case, *inputs, tmp_path / "alone", "--device=cuda")
    # Of the test device there are four, so five workers share them and do without NCCL.
    for workers in (2, 3, 5) if case in ("qat-wide-photos", "recipe") else (3,):
        place = ["--device=cuda", f"--workers={workers}"]
        assert results(case, *inputs, tmp_path / str(workers), *place) == alone, place


@pytest.mark.parametrize("case", ["train", "train-zoo-sgd", "calibrate-mse", "qat"])
def test_another_seed_gives_other_bytes(case, inputs, tmp_path):
    first, second = (results(case, *inputs, tmp_path / seed, f"seed={seed}") for seed in "01")
    assert first["model.onnx"] != second["model.onnx"]


@pytest.mark.parametrize("case", CASES)
def test_results_do_not_depend_on_being_killed_and_resumed(case, inputs, tmp_path):
    assert_resumes_alike(case, *inputs, tmp_path)


@pytest.mark.parametrize("case", ["qat-tensorrt-live", "recipe", "detect-recipe"])
def test_results_on_gpus_do_not_depend_on_being_resumed(case, inputs, gpu, tmp_path):
    assert_resumes_alike(case, *inputs, tmp_path)


def assert_resumes_alike(case, model, data, tmp_path):
    out = tmp_path / "broken"
    command = command_of(case, model, data, out)
    # Each command dies as it begins its second checkpoint, so the run resumes from every one.
    fault = file_fault("*.ckpt.partial", "raise", signal.SIGKILL, nth=2)
    for _ in range(30):
        with Running(*command, fault=fault) as run:
            if run.finish() == 0:
                break
            assert "killed by signal 9" in run.messages()
        command = ["resume", out, f"--workers={1 if '--workers=3' in command else 3}"]
    assert (command[0], summary_of(out)["status"]) == ("resume", "done")
    assert results_in(out) == results(case, model, data, tmp_path / "whole")


def test_the_cache_saves_reads_and_changes_nothing(model, data, tmp_path):
    plain = ["quant.rounding=nearest", "quant.equalize=false", "quant.correct_bias=false"]
    plain += ["quant.judge_images=1", "task=distill"]  # no labels to check, and little to judge
    uncached = results("qat-wide-photos", model, data, tmp_path / "a", "data.cache=0", *plain)
    # An image is read to recognise the data, to check it, twice to calibrate, and then to train.
    sixth_read = file_fault("*/red/005.jpg", "fail", errno.EIO, nth=6)
    for size, status in ((0, 1), (1, 0)):
        command = [*command_of("qat-wide-photos", model, data, tmp_path / "b"), *plain]
        with Running(*command, f"data.cache={size}", "--force", fault=sixth_read) as run:
            assert run.finish() == status, run.messages()
    assert results_in(tmp_path / "b")["model.onnx"] == uncached["model.onnx"]


def test_the_command_joins_a_job_that_mpirun_started(model, data, tmp_path):
    alone = results("qat", model, data, tmp_path / "alone")
    command = command_of("qat", model, data, tmp_path / "job")
    with Running(*command, prefix=under_mpirun("-n", 3)) as run:
        assert run.finish() == 0
        assert "3 workers" in run.messages()
    assert results_in(tmp_path / "job") == alone
