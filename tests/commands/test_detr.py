"""Detectors that answer a set of queries."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import queries
from boxes import NAMES, judged, write
from support import PLAIN, error_of, evaluate, run_stage


def labelled_by(kind, model, root, ids=(0, 1, 2)):
    """Images whose labels are some of the model's own boxes, a little moved. Returns COCO's form of
    those labels and of all its boxes."""
    random, images, objects, found = np.random.default_rng(0), [], [], []
    (root / "images").mkdir(parents=True)
    for number in range(24):
        image = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((64, 64))
        image.save(root / f"images/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 64, "height": 64})
        for place, (*box, score, label) in enumerate(queries.found_by(kind, model, image)):
            entry = {"image_id": number, "category_id": int(label), "bbox": box}
            found.append(entry | {"score": score})
            if place in (0, 2, 5) and label in ids:
                moved = {"bbox": [*box[:2], *box[2:] * random.uniform(0.8, 1, 2)], "area": 1}
                objects.append(entry | moved | {"id": len(objects) + 1, "iscrowd": 0})
    categories = [{"id": number, "name": name} for number, name in zip(ids, NAMES, strict=True)]
    truth = {"info": {}, "images": images, "annotations": objects, "categories": categories}
    write(root / "labels.json", json.dumps(truth))
    return truth, found


@pytest.fixture(scope="module", params=queries.KINDS)
def subject(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("queries")
    model = queries.export(kind, folder / "model.onnx")
    return kind, model, folder / "data", labelled_by(kind, model, folder / "data")


def test_the_ap_is_that_of_pycocotools(subject):
    kind, model, data, (truth, found) = subject
    most = ["detect.max_boxes=12"] if kind == "rtdetr" else []
    figures = evaluate(model, data, *PLAIN, *most)
    assert figures["ap"] > 5
    assert (figures["ap50"], figures["ap"]) == pytest.approx(judged(truth, found)[:2], abs=0.01)


def test_qat_reaches_the_decoder_and_keeps_the_ending(subject, tmp_path):
    kind, model, data, _ = subject
    words = [*PLAIN, "quant.guard=false", "train.steps=4", "train.batch=4"]
    summary = run_stage("qat", model, data, tmp_path, *words)
    written = tmp_path / "model.onnx"
    # Picked queries change places, which must not count as noise.
    assert summary["metrics"]["sqnr"] > 20
    assert evaluate(written, data, "eval.images=24")["ap"] > 5
    weights = [one for one in onnx.load(written).graph.initializer if [*one.dims] == [32, 32]]
    assert [one.data_type for one in weights] == [onnx.TensorProto.INT8]
    image = Image.open(data / "images/0.png")
    best = [queries.found_by(kind, file, image)[0][4] for file in (model, written)]
    assert best[1] == pytest.approx(best[0], abs=0.02)


def test_labels_do_not_train_it(subject, tmp_path):
    _, model, data, _ = subject
    assert "a DETR cannot learn" in error_of(
        "train", model, "--data", data, "--out", tmp_path, *PLAIN
    )


def test_scores_go_by_cocos_ids_or_the_configs_names(tmp_path):
    model = queries.export("detr", tmp_path / "model.onnx", classes=5)
    truth, found = labelled_by("detr", model, tmp_path / "data", ids=(1, 2, 4))
    wanted = judged(truth, found)[1]
    assert evaluate(model, tmp_path / "data", *PLAIN)["ap"] == pytest.approx(wanted, abs=0.01)
    for entry, key in [(one, "id") for one in truth["categories"]] + [
        (one, "category_id") for one in truth["annotations"]
    ]:
        entry[key] = 9 - entry[key]
    write(tmp_path / "data/labels.json", json.dumps(truth))
    assert "detects 5 others" in error_of("eval", model, "--data", tmp_path / "data", *PLAIN)
    names = dict(enumerate(["N/A", *NAMES[:2], "N/A", NAMES[2]]))
    write(tmp_path / "config.json", json.dumps({"model_type": "detr", "id2label": names}))
    assert evaluate(model, tmp_path / "data", *PLAIN)["ap"] == pytest.approx(wanted, abs=0.01)
