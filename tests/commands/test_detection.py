"""Training, scoring and running detectors."""

import json

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from boxes import (
    NAMES,
    as_coco,
    detections,
    judged,
    scenes,
    small_cfg,
    write,
    write_coco,
    write_dataset,
    write_images,
)
from support import (
    ROOT,
    bitflock,
    error_of,
    evaluate,
    inspect,
    load_images,
    outputs_in_onnxruntime,
    run_stage,
    summary_of,
)


def settings_of(out):
    return yaml.safe_load((out / "recipe.yaml").read_text())


def test_a_detector_learns_from_nothing(detector, box_data):
    summary = summary_of(detector.parent)
    assert summary["baseline"]["ap50"] < 10 < 90 < summary["metrics"]["ap50"]
    assert evaluate(detector, box_data) == summary["metrics"]
    onnx.checker.check_model(detector, full_check=True)
    grids = outputs_in_onnxruntime(detector, {"images": np.zeros((2, 3, 64, 64), np.float32)})
    assert [grid.shape for grid in grids] == [(2, 24, 4, 4), (2, 24, 8, 8)]
    # The objects' sides are 12 to 29 pixels, in images that are shrunk to two thirds.
    anchors = np.reshape(settings_of(detector.parent)["detect"]["anchors"], (6, 2))
    assert 8 <= anchors.min() < 11 < 16 < anchors.max() <= 20
    assert sorted(anchors.prod(1)) == list(anchors.prod(1))


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_those_of_pycocotools(seed, detector, tmp_path):
    """On labels that are moved, mislabelled, doubled and turned into crowds."""
    random = np.random.default_rng(seed)
    named = scenes(40, seed)
    for _, objects in named.values():
        for label, *box in [objects.pop() for _ in range(len(objects))] * random.integers(1, 3):
            is_crowd = random.random() < 0.15
            moved = box + random.uniform(-3, 3, 4) + np.array([-9, -9, 9, 9]) * is_crowd
            wrong = (label + (random.random() < 0.1)) % 3
            objects.append((int(wrong), *moved.clip(0, [96, 72] * 2).tolist(), *[1] * is_crowd))
    images = write_images(tmp_path / "data", named)
    write_coco(images / "labels.json", named)
    settings = [[], ["detect.classes_per_box=all", "detect.nms=0.8"], ["detect.max_boxes=2"]][seed]
    found = detections(detector, images, tmp_path / "out", "detect.class_ids=[11,18,73]", *settings)
    ap50, ap, ap50s, aps = judged(as_coco(named), found)
    assert 15 < ap50 < 85
    ours = evaluate(detector, images, *settings, "--workers=2")
    assert [ours["ap50"], ours["ap"]] == pytest.approx([ap50, ap], abs=1e-6)
    by_class = [[ours["classes"][name][key] for name in NAMES] for key in ("ap50", "ap")]
    assert np.abs(by_class - np.array([ap50s, aps])).max() < 1e-6


def test_predict_writes_each_format(detector, box_data, tmp_path):
    inputs = [
        box_data / "images/val/0104.png",
        write_images(tmp_path / "more", scenes(1, 0, first=104)),
    ]
    bitflock("predict", detector, *inputs, "--out", tmp_path, "detect.write=[pictures,coco,yolo]")
    full, empty = json.loads((tmp_path / "predictions.json").read_text())["predictions"]
    assert (full["width"], full["height"], empty["objects"]) == (96, 72, [])
    ours, labels = (
        np.loadtxt(tmp_path / full["files"]["yolo"]),
        np.loadtxt(box_data / "labels/val/0104.txt"),
    )
    assert len(ours) == len(labels) == len(json.loads((tmp_path / "coco.json").read_text()))
    assert np.abs(ours[:, None, :5] - labels).max(2).min(0).max() < 0.2
    edges = np.reshape([found["box"] for found in full["objects"]], (-1, 2, 2)) / (96, 72)
    assert np.abs(ours[:, 1:5] - np.hstack([edges.mean(1), np.ptp(edges, axis=1)])).max() < 1e-3
    assert (tmp_path / empty["files"]["yolo"]).read_text() == ""

    drawn = np.asarray(Image.open(tmp_path / full["files"]["pictures"]), int)
    changed = np.abs(drawn - np.asarray(Image.open(inputs[0]))).mean(2)
    for found in full["objects"]:
        left, top, right, bottom = np.rint(found["box"]).astype(int)
        assert changed[bottom - 2 : bottom + 1, left:right].mean(1).max() > 15
        assert top < bottom
    message = error_of("predict", detector, tmp_path / "pictures", "--out", tmp_path)
    assert "would replace the input" in message


def test_other_classes_get_a_new_head_that_inherits_by_name(detector, tmp_path):
    named = scenes(20, 4)
    two = {k: (v[0], [(1 - c // 2, *box) for c, *box in v[1] if c != 1]) for k, v in named.items()}
    data = write_dataset(tmp_path / "data", train=two)
    write(data / "data.yaml", "train: images/train\nnames: [red, sky]")
    summary = run_stage(
        "train",
        detector,
        data,
        tmp_path / "run",
        "train.steps=60",
        "detect.fit_anchors=false",
        "eval.split=train",
    )
    before, after = summary["baseline"]["classes"], summary["metrics"]["classes"]
    assert before["red"]["ap50"] > 80
    assert after["sky"]["ap50"] > max(80, before["sky"]["ap50"])
    assert settings_of(tmp_path / "run")["train"]["head"] == "new"
    assert "gives it a new head" in error_of(
        "qat", detector, "--data", data, "--out", tmp_path / "b"
    )
    bitflock("run", tmp_path / "run/recipe.yaml", "--out", tmp_path / "again")
    assert (tmp_path / "again/model.onnx").read_bytes() == (
        tmp_path / "run/model.onnx"
    ).read_bytes()


def test_qat_needs_no_labels_and_beats_calibration(detector, box_data, tmp_path):
    images = write_images(tmp_path / "images", scenes(60, 9))
    bits = ["quant.weight_bits=4", "quant.activation_bits=5", "quant.rounding=nearest"]
    calibrated = run_stage("calibrate", detector, images, tmp_path / "a", *bits)["metrics"]
    assert set(calibrated) == {"sqnr", "images"}
    run_stage("qat", detector, images, tmp_path / "b", *bits)
    # By the float model's boxes. The sqnr is mostly that of empty cells, which the loss discounts.
    boxes = detections(detector, images, tmp_path / "float", "detect.confidence=0.5")
    truth = {
        "images": [{"id": number} for number in range(60)],
        "categories": [{"id": number} for number in {box["category_id"] for box in boxes}],
        "annotations": [
            box | {"id": i + 1, "iscrowd": 0, "area": 1} for i, box in enumerate(boxes)
        ],
    }
    before, trained = (
        judged(truth, detections(tmp_path / run / "model.onnx", images, tmp_path / "found"))[1]
        for run in "ab"
    )
    assert trained > before
    # On the larger split, since one box of the other is worth nearly as much as the margin.
    after = evaluate(tmp_path / "b/model.onnx", box_data / "images/train")
    assert after["ap50"] > evaluate(detector, box_data / "images/train")["ap50"] - 3


def test_the_quantized_file_gives_our_grids_in_onnxruntime(detector, box_data, tmp_path):
    summary = run_stage("qat", detector, box_data, tmp_path / "run", "train.steps=20")
    assert summary["metrics"]["ap50"] > summary["baseline"]["ap50"] - 1.5
    images = load_images(
        sorted(box_data.glob("images/val/*")), fit=lambda image: image.resize((64, 64))
    )
    np.save(tmp_path / "x.npy", images)
    lines = bitflock(
        "predict", tmp_path / "run/model.onnx", tmp_path / "x.npy", "--out", tmp_path
    ).stdout
    theirs = outputs_in_onnxruntime(tmp_path / "run/model.onnx", {"images": images})
    for line, grid in zip(lines.splitlines(), theirs, strict=True):
        assert np.abs(np.load(line.removeprefix("wrote ")) - grid).mean() < 0.01


@pytest.mark.parametrize(
    "option", ["train.average=0", "train.sampling=balanced", "data.augment=[]"]
)
def test_options_change_the_training(option, detector, box_data, tmp_path):
    for run, settings in (("a", []), ("b", [option])):
        run_stage(
            "train", detector, box_data, tmp_path / run, "train.steps=4", "eval.images=0", *settings
        )
    assert (tmp_path / "a/model.onnx").read_bytes() != (tmp_path / "b/model.onnx").read_bytes()


@pytest.mark.parametrize("recipe", ["bccd", "xview", "yolov7-tensorrt"])
def test_the_recipes_run(recipe, detector, box_data, tmp_path):
    words = ["--model", detector, "--data", box_data, "--out", tmp_path, "data.size=64"]
    bitflock("run", ROOT / f"recipes/{recipe}.yaml", *words, "train.steps=2")
    assert summary_of(tmp_path)["metrics"]["ap50"] > 30


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (
            ["train", "detect.head=yolov8"],
            "detect.head=yolov8 with these detect.anchors does not fit",
        ),
        (["train", "detect.anchors=[1,2,3]"], "does not fit the model's outputs"),
        (["train", "detect.class_ids=[1]"], "has 1 numbers, but the model has 3 classes"),
        (["train", "data.size=72"], "or export it again at that size"),
        (["qat", "task=classify"], "task classify needs one output"),
    ],
)
def test_settings_that_do_not_fit_are_refused(words, cause, detector, box_data, tmp_path):
    assert cause in error_of(words[0], detector, "--data", box_data, "--out", tmp_path, *words[1:])


def test_labels_are_asked_for_where_they_are_needed(detector, model, data, tmp_path):
    for source in (detector, "zoo:yolov3-tiny"):
        assert "YOLO, COCO, Pascal VOC" in error_of(
            "train", source, "--data", data, "--out", tmp_path
        )
    for setting, cause in (
        ("data.augment=mosaic", "mix the classes"),
        ("task=detect", "detect.head"),
    ):
        assert cause in error_of("train", model, "--data", data, "--out", tmp_path, setting)


@pytest.mark.parametrize("file", ["small.names", "classes.txt"])
def test_a_cfg_takes_its_classes_from_the_list_beside_it(file, tmp_path):
    write(tmp_path / file, "\n".join(NAMES))
    facts = inspect(write(tmp_path / "small.cfg", small_cfg()))
    assert json.loads(facts["metadata"]["bitflock.classes"]) == NAMES
