"""Masks, keypoints, rotated boxes, built-in post-processing and other input sizes."""

import contextlib
import functools
import io
import json

import numpy as np
import onnx
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import yolos
from boxes import NAMES, detections, write
from support import Net, bitflock, error_of, evaluate, outputs_in_onnxruntime, run_stage

METRICS = {"segment": "mask_ap", "pose": "keypoint_ap", "obb": "ap"}


@pytest.fixture(scope="module")
def ultralytics():
    return pytest.importorskip("ultralytics")


@pytest.fixture(scope="module")
def exports(ultralytics, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return functools.cache(lambda task: yolos.export(yolos.EXPORTS[task][0], folder))


@pytest.fixture(scope="module", params=METRICS)
def trained(request, exports, tmp_path_factory):
    """The task, its data, and a run that gave an export a new head for it."""
    task, folder = request.param, tmp_path_factory.mktemp(request.param)
    splits = {"train": yolos.shapes(task, 96, 1), "val": yolos.shapes(task, 40, 2)}
    data = yolos.write_shapes(folder / "data", task, **splits)
    run_stage("train", exports(task), data, folder / "run", "train.steps=240", "train.batch=8")
    return task, data, folder / "run"


def test_each_task_is_learnt_and_logged(trained):
    task, _, run = trained
    assert json.loads((run / "summary.json").read_text())["metrics"][METRICS[task]] > 30
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    parts = [value for key, value in lines[-1].items() if key.endswith("_loss")]
    assert len(parts) == 4
    assert sum(parts) == pytest.approx(lines[-1]["loss"], 1e-4)
    watched = [line["val_ap"] for line in lines if "val_ap" in line]
    assert len(watched) > 3
    assert watched[-1] > watched[0]


def test_ultralytics_runs_the_int8_file(trained, ultralytics, tmp_path):
    task, data, run = trained
    summary = run_stage("qat", run / "model.onnx", data, tmp_path / "int8", "train.steps=5")
    assert summary["metrics"][METRICS[task]] > summary["baseline"][METRICS[task]] - 4
    theirs = ultralytics.YOLO(tmp_path / "int8/model.onnx")
    assert (theirs.task, theirs.names) == (task, dict(enumerate(NAMES)))
    image = data / "images/val/2001.png"
    (result,) = theirs.predict(image, verbose=False, iou=0.45)
    bitflock("predict", tmp_path / "int8/model.onnx", image, "--out", tmp_path / "found")
    found = json.loads((tmp_path / "found/predictions.json").read_text())["predictions"][0]
    key, best = (
        {"segment": "mask", "pose": "keypoints", "obb": "corners"}[task],
        found["objects"][0],
    )
    boxes = result.obb if task == "obb" else result.boxes
    assert key in best
    assert np.abs(boxes.xyxy.numpy() - best["box"]).max(1).min() < 3


def test_the_ap_is_that_of_the_judges(trained, ultralytics, tmp_path):
    task, data, run = trained
    protocol = ["detect.classes_per_box=all", "detect.nms=0.7", "detect.max_boxes=300"]
    if task == "obb":
        found = detections(run / "model.onnx", data / "images/val", tmp_path / "out", *protocol)
        theirs = rotated_ap(found, yolos.shapes(task, 40, 2))
        assert evaluate(run / "model.onnx", data)["ap"] == pytest.approx(theirs, abs=0.05)
        return
    labels = yolos.write_shapes_as_coco(tmp_path / "coco", yolos.shapes(task, 40, 2))
    found = detections(run / "model.onnx", labels.parent / "images", tmp_path / "out", *protocol)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        judge = COCOeval(truth, truth.loadRes(found), "segm" if task == "segment" else "keypoints")
        judge.params.maxDets = [300 if task == "segment" else 20]
        judge.params.kpt_oks_sigmas = np.full(3, 1 / 3)
        judge.evaluate()
        judge.accumulate()
    theirs = 100 * judge.eval["precision"][:, :, :, 0, 0].mean()
    assert evaluate(run / "model.onnx", labels)[METRICS[task]] == pytest.approx(theirs, abs=1e-6)


def rotated_ap(found, named):
    import torch
    from ultralytics.models.yolo.obb import OBBValidator
    from ultralytics.utils import metrics, ops

    def boxes(corners):
        return ops.xyxyxyxy2xywhr(torch.tensor(np.array(corners)).float().view(-1, 8))

    judge, hits, labels = OBBValidator(args={"plots": False}), [], []
    for name, (_, objects) in named.items():
        own = [entry for entry in found if entry["image_id"] == int(name)]
        labels += [label for label, _ in objects]
        overlaps = metrics.batch_probiou(
            boxes([corners for _, corners in objects]), boxes([one["segmentation"] for one in own])
        )
        classes = torch.tensor([entry["category_id"] for entry in own])
        hits.append(
            judge.match_predictions(classes, torch.tensor(labels[-len(objects) :]), overlaps)
        )
    scores, classes = (np.array([one[key] for one in found]) for key in ("score", "category_id"))
    figures = metrics.ap_per_class(torch.cat(hits).numpy(), scores, classes, np.array(labels))
    return 100 * figures[5].mean()


def test_other_forms_of_labels_score_alike(trained, tmp_path):
    task, data, run = trained
    model, images = run / "model.onnx", data / "images/val"
    if task == "obb":
        (tmp_path / "images").mkdir()
        for name, (image, objects) in yolos.shapes(task, 40, 2).items():
            image.save(tmp_path / f"images/{name}.png")
            rows = [
                f"{' '.join(map(str, at.ravel()))} {NAMES[label]} 0\r\n" for label, at in objects
            ]
            write(tmp_path / f"labelTxt/{name}.txt", "imagesource:x\r\ngsd:0.1\r\n" + "".join(rows))
        assert evaluate(model, tmp_path)["ap"] == pytest.approx(evaluate(model, data)["ap"])
        return
    # What predict writes, without its scores, are labels that it meets.
    bitflock("predict", model, images, "--out", tmp_path / "out", "detect.write=yolo")
    yolos.write_shapes(tmp_path / "own", task, val=yolos.shapes(task, 40, 2))
    for file in (tmp_path / "out/yolo").iterdir():
        rows = [line.rsplit(" ", 1)[0] + "\n" for line in file.read_text().splitlines()]
        write(tmp_path / "own/labels/val" / file.name, "".join(rows))
    assert (
        evaluate(
            model,
            tmp_path / "own",
            "detect.confidence=0.25",
            "detect.nms=0.45",
            "detect.classes_per_box=best",
        )[METRICS[task]]
        > 90
    )


def test_boxes_alone_do_not_teach_shapes(trained, box_data, tmp_path):
    model = trained[2] / "model.onnx"
    assert "have none; task=detect" in error_of(
        "train", model, "--data", box_data, "--out", tmp_path
    )
    assert "ap" in evaluate(model, box_data, "task=detect")


@pytest.mark.parametrize(("name", "nms"), [("yolo26n", False), ("yolov8n", True)])
def test_post_processing_stays_and_gives_our_boxes(name, nms, ultralytics, tmp_path):
    splits = {split: yolos.shapes("detect", 32, n, 64) for n, split in enumerate(("train", "val"))}
    data = yolos.write_shapes(tmp_path / "data", "detect", **splits)
    model = yolos.export(name, tmp_path, nms=nms)
    summary = run_stage("train", model, data, tmp_path / "run", "train.steps=200", "train.batch=8")
    model = tmp_path / "run/model.onnx"
    # The new head has learnt its boxes in the form in which the file is read.
    assert evaluate(model, data)["ap"] == pytest.approx(summary["metrics"]["ap"], abs=0.01)
    assert summary["metrics"]["ap"] > 1
    onnx.checker.check_model(model, full_check=True)
    threshold = 0.25 if nms else 0.001
    found = detections(
        model, data / "images/val", tmp_path / "out", f"detect.confidence={threshold}"
    )
    assert found
    for key, (image, _) in splits["val"].items():
        pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
        rows = outputs_in_onnxruntime(model, {"images": pixels})[0][0]
        ours = [(one["score"], one["category_id"]) for one in found if one["image_id"] == int(key)]
        has_area = (rows[:, 2:4].clip(0, 64) > rows[:, :2].clip(0, 64)).all(1)
        theirs = rows[(rows[:, 4] > threshold) & has_area][:3, 4:]
        np.testing.assert_allclose(np.reshape(ours[:3], (-1, 2)), theirs, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options"), [("yolo11n-pose", {}), ("yolo26n-seg", {"nms": False})]
)
def test_a_resized_model_is_one_exported_at_that_size(
    name, options, ultralytics, box_data, tmp_path
):
    large = yolos.export(name, tmp_path / "large", 160, **options)
    wanted = yolos.export(name, tmp_path / "wanted", (96, 128), **options)
    words = ["data.size=[96,128]", "task=distill", f"train.teacher={large}", "train.lr=0"]
    run_stage("train", large, box_data, tmp_path / "run", *words, "train.steps=1", "eval.images=0")
    feeds = {"images": np.random.default_rng(0).random((1, 3, 96, 128), np.float32)}
    ours, theirs = (
        outputs_in_onnxruntime(file, feeds) for file in (tmp_path / "run/model.onnx", wanted)
    )
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4)
    onnx.checker.check_model(tmp_path / "run/model.onnx", full_check=True)
    assert "export it again" in error_of("eval", large, "--data", box_data, "data.size=100")


CORNERS = "10 10 30 10 30 20 10 20"


@pytest.mark.parametrize(
    ("task", "file", "labels", "message"),
    [
        ("obb", "labelTxt/a.txt", f"{CORNERS} red 0\n1 2 3 red 0", "line 2: it is not 'x1 y1"),
        ("obb", "labelTxt/a.txt", f"{CORNERS} red 0\nnan{CORNERS[2:]} red 0", "line 2"),
        ("segment", "labels/a.txt", "0 .1 .1 .5 .1 .5 .5 .2", "line 1"),
        ("segment", "a.json", {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "odd count"),
        ("segment", "a.json", {"segmentation": "none"}, "not in COCO's form"),
        ("segment", "a.json", {"segmentation": {"size": [64, 96], "counts": [9, 10**9]}}, "mask"),
        ("segment", "a.json", {"segmentation": {"size": [10**9] * 2, "counts": [0]}}, "mask"),
        ("pose", "a.json", {"keypoints": [1, 2, 2, 4]}, "three numbers each"),
        ("pose", "labels/a.txt", "0 .5 .5 .2 .2 .5 .5 2", "3 keypoints of 3 numbers"),
    ],
)
def test_a_malformed_shape_is_named(task, file, labels, message, exports, tmp_path):
    (tmp_path / "images").mkdir()
    yolos.shapes(task, 1, 0)["0000"][0].save(tmp_path / "images/a.png")
    if isinstance(labels, dict):
        one = labels | {"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 9, 9]}
        lists = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [one]}
        labels = json.dumps(lists | {"categories": [{"id": 1, "name": "red"}]})
    elif task != "obb":
        shape = "kpt_shape: [3, 3]" if task == "pose" else ""
        write(tmp_path / "data.yaml", f"train: images\nnames: [red]\n{shape}")
    write(tmp_path / file, labels)
    error = error_of("train", exports(task), "--data", tmp_path, "--out", tmp_path / "run")
    assert message in error
    assert file in error


def test_corners_are_recognised_where_a_blank_image_turns_them_inside_out(ultralytics, tmp_path):
    model = onnx.load(yolos.export("yolo26n", tmp_path, nms=False))
    coarsest = next(one for one in model.graph.node if one.name.endswith("cv2.2.2/Conv"))
    coarsest.input[2] = "turned"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, -3, "f"), "turned"))
    onnx.save(model, tmp_path / "turned.onnx")
    image = yolos.shapes("detect", 1, 0, 64)["0000"][0]
    image.save(tmp_path / "1.png")
    found = detections(tmp_path / "turned.onnx", tmp_path / "1.png", tmp_path / "out")
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
    rows = outputs_in_onnxruntime(tmp_path / "turned.onnx", {"images": pixels})[0][0]
    corners = np.cumsum(np.reshape(found[0]["bbox"], (2, 2)), 0).ravel()
    assert np.abs(rows[:, :4].clip(0, 64) - corners).max(1).min() < 0.02


@pytest.mark.parametrize("op", ["Reshape", "ReduceSum"])
def test_a_size_that_would_take_a_guess_is_refused(op, data, tmp_path):
    net = Net((1, 3, 16, 16))
    sizes = [1, 4, 4, 4, 4, 4] if op == "Reshape" else [2, 3]
    result = net.node(op, net.conv("x", 3, 4, "conv"), net.integers(*sizes))
    model = net.save(tmp_path / "model.onnx", result)
    error = error_of("eval", model, "--data", data, "data.size=32")
    assert f"({op}) holds values that fit only the exported size" in error


def test_sizes_that_grow_along_the_grid_are_not_taken_for_corners(ultralytics, tmp_path):
    model = onnx.load(yolos.export("yolov8n", tmp_path))
    finest = next(one for one in model.graph.node if one.name.endswith("cv2.0.2/Conv"))
    # Each edge lies as many cells away as the cell's number along its axis.
    bins, (down, across) = np.arange(16)[:, None, None], np.indices((8, 8))
    ramps = np.concatenate([50 * (bins == far) for far in (across, down) * 2])[None].astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(ramps, "ramps"))
    weights = next(one for one in model.graph.initializer if one.name == finest.input[1])
    # The ramps go in through the layer itself, as if it had learned them.
    weights.CopyFrom(
        onnx.numpy_helper.from_array(np.eye(64, dtype="f")[..., None, None], weights.name)
    )
    place = list(model.graph.node).index(finest)
    model.graph.node.insert(place, onnx.helper.make_node("Add", [finest.input[0], "ramps"], ["in"]))
    model.graph.node[place + 1].input[0] = "in"
    onnx.save(model, tmp_path / "ramps.onnx")
    image = yolos.shapes("detect", 1, 0, 64)["0000"][0]
    image.save(tmp_path / "1.png")
    found = detections(tmp_path / "ramps.onnx", tmp_path / "1.png", tmp_path / "out")
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
    rows = outputs_in_onnxruntime(tmp_path / "ramps.onnx", {"images": pixels})[0][0].T
    wanted = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]).clip(0, 64)
    assert found
    for one in found:
        corners = np.cumsum(np.reshape(one["bbox"], (2, 2)), 0).ravel()
        assert np.abs(wanted - corners).max(1).min() < 0.02
