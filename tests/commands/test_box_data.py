"""Labels of boxes, in each format and as people keep them. A trained detector reads them back."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from boxes import (
    NAMES,
    as_coco,
    scenes,
    write,
    write_coco,
    write_dataset,
    write_images,
    write_voc,
    write_xview,
    write_yolo,
)
from support import bitflock, error_of, evaluate, inspect

TRAIN, VAL = scenes(7, 5), scenes(11, 6, first=100)
SPLITS = {"train": TRAIN, "val": VAL}


def figures(model, data, *settings):
    metrics = evaluate(model, data, *settings)
    return [metrics["images"], metrics["ap50"], metrics["ap"]]


@pytest.fixture(scope="module")
def expected(detector, tmp_path_factory):
    found = figures(detector, write_dataset(tmp_path_factory.mktemp("plain"), **SPLITS))
    assert found[1] > 70
    return pytest.approx(found, abs=0.3)


def roboflow_yolo(root):
    for split, named in (("train", TRAIN), ("valid", VAL)):
        write_images(root / split / "images", named)
        write_yolo(root / split / "labels", named)
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(root / "data.yaml", f"{paths}nc: 3\nnames: {NAMES}\n")


def moved_yolo(root):
    write_dataset(root, **SPLITS)
    paths = "path: /home/nobody/sets/x\ntrain: [images/train]\nval: C:\\sets\\x\\images\\val\n"
    write(root / "mine.yml", paths + "names:\n  0: blue\n  1: green\n  2: red\n")
    (root / "data.yaml").unlink()


def bare_yolo_with_the_same_names_in_both_splits(root):
    for split, named in SPLITS.items():
        renamed = {str(index): value for index, value in enumerate(named.values())}
        write_images(root / "images" / split, renamed)
        write_yolo(root / "labels" / split, {k: v for k, v in renamed.items() if v[1]})


def darknet_lists(root):
    write_images(root / "obj", TRAIN | VAL)
    write_yolo(root / "obj", TRAIN | VAL)
    write(root / "obj.names", "\n".join(NAMES))
    for split, named in (("train", TRAIN), ("valid", VAL)):
        write(root / f"{split}.txt", "".join(f"data/obj/{name}.png\r\n" for name in named))


def windows_text(root):
    write_dataset(root, **SPLITS)
    for index, file in enumerate(sorted(root.rglob("*.txt"))):
        text = file.read_text().replace(" ", "\t ").replace("\n", " \r\n\r\n")
        file.write_text(text, ["utf-8-sig", "utf-16"][index % 2], newline="")
    write(root / "labels/val/classes.txt", "\n".join(NAMES))


def polygons(root):
    write_dataset(root, **SPLITS)
    for name, (_, objects) in VAL.items():
        lines = [
            f"{label}.0 {x0 / 96} {y0 / 72} {x1 / 96} {y0 / 72} {x1 / 96} {y1 / 72}"
            for label, x0, y0, x1, y1 in objects
        ]
        write(root / f"labels/val/{name}.txt", "\n".join(lines))


def coco(root):
    for split, named in SPLITS.items():
        write_images(root / f"{split}2017", named)
        write_coco(root / f"annotations/instances_{split}2017.json", named)
    captions = {**as_coco(VAL), "annotations": [{"image_id": 100, "caption": "three boxes"}]}
    write(root / "annotations/captions_val2017.json", json.dumps(captions))


def roboflow_coco(root):
    for split, named in (("train", TRAIN), ("valid", VAL)):
        labels = as_coco(named)
        labels["categories"] = [
            {"id": 0, "name": "shapes", "supercategory": "none"},
            *({**entry, "supercategory": "shapes"} for entry in labels["categories"][::-1]),
        ]
        write(write_images(root / split, named) / "_annotations.coco.json", json.dumps(labels))


def voc(root):
    root /= "VOCdevkit/VOC2012"
    write_images(root / "JPEGImages", TRAIN | VAL)
    write_images(root / "SegmentationClass", {k: (v[0] * 0, []) for k, v in VAL.items()})
    write_voc(root / "Annotations", TRAIN | VAL)
    for split, named in (SPLITS | {"trainval": TRAIN | VAL}).items():
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(named))
    write(root / "ImageSets/Segmentation/val.txt", "0100")


def voc_of_images_that_were_shrunk(root):
    for split, named in SPLITS.items():
        doubled = {
            name: (pixels.repeat(2, 0).repeat(2, 1), [(c, *(2 * v for v in b)) for c, *b in boxes])
            for name, (pixels, boxes) in named.items()
        }
        write_voc(write_images(root / split, named), doubled)


def voc_with_a_templates_size_and_difficult_specks(root):
    box = "<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>3</xmax><ymax>3</ymax></bndbox>"
    speck = f"<object><name>Red</name><difficult>1</difficult>{box}</object>"
    for split, named in SPLITS.items():
        write_voc(write_images(root / split, named), named)
    for file in root.rglob("*.xml"):
        text = file.read_text().replace("96</width><height>72", "48</width><height>48")
        file.write_text(text.replace("</size>", "</size>" + speck * (file.stem == "0101")))


def xview(root):
    for split, named in SPLITS.items():
        write_images(root / f"{split}_images", named, ".tif")
        write_xview(root / f"xView_{split}.geojson", named, ".tif")


LAYOUTS = [roboflow_yolo, moved_yolo, bare_yolo_with_the_same_names_in_both_splits, darknet_lists]
LAYOUTS += [windows_text, polygons, coco, roboflow_coco, voc, voc_of_images_that_were_shrunk, xview]
LAYOUTS += [voc_with_a_templates_size_and_difficult_specks]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes(layout, detector, expected, tmp_path):
    layout(tmp_path)
    assert figures(detector, tmp_path) == expected
    assert evaluate(detector, tmp_path, "eval.split=train")["images"] == len(TRAIN)


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        (roboflow_yolo, "data.yaml"),
        (roboflow_yolo, "valid"),
        (roboflow_yolo, "valid/images"),
        (windows_text, "images/val"),
        (coco, "annotations/instances_val2017.json"),
    ],
)
def test_a_part_of_a_dataset_may_be_given(layout, part, detector, expected, tmp_path):
    layout(tmp_path)
    assert figures(detector, tmp_path / part) == expected


def test_an_unsplit_folder_is_scored_whole_and_outputs_in_it_are_no_data(
    detector, expected, tmp_path
):
    write_voc(tmp_path / "xml", VAL)
    images = write_images(tmp_path / "my pictures", VAL)
    bitflock("predict", detector, images, "--out", tmp_path / "a", "detect.write=[pictures,yolo]")
    assert figures(detector, tmp_path) == expected


def test_a_split_that_predict_wrote_into_is_still_scored(detector, expected, tmp_path):
    roboflow_coco(tmp_path)
    valid = tmp_path / "valid"
    bitflock("predict", detector, valid, "--out", valid, "detect.write=[pictures,yolo,coco,xview]")
    assert figures(detector, tmp_path) == expected


def test_training_images_beside_unlabelled_tests_are_not_scored_whole(detector, tmp_path):
    write_yolo(write_images(tmp_path / "train", VAL), VAL)
    write_images(tmp_path / "test", TRAIN)
    assert "has only training images" in error_of("eval", detector, "--data", tmp_path)
    result = bitflock("eval", detector, "--data", tmp_path, "--json", "eval.split=holdout")
    assert json.loads(result.stdout)["images"] == 1
    assert "the 7 test image(s) have no labels" in result.stderr


def test_unlabelled_training_images_calibrate_but_do_not_train(detector, expected, tmp_path):
    data = write_dataset(tmp_path / "data", **SPLITS)
    shutil.rmtree(data / "labels/train")
    assert figures(detector, data) == expected
    assert inspect(detector, "--data", data)["data"]["training_images"] == len(TRAIN)
    assert "label" in error_of("train", detector, "--data", data, "--out", tmp_path / "run")


def test_classes_are_matched_by_name(detector, expected, tmp_path):
    turned = {k: (v[0], [((c + 1) % 3, *box) for c, *box in v[1]]) for k, v in VAL.items()}
    write_dataset(tmp_path / "other", val=turned)
    write(tmp_path / "other/data.yaml", "val: images/val\nnames: [Red, blue, green]")
    data = write_dataset(tmp_path / "data", train=TRAIN)
    assert figures(detector, data, f"data.val={tmp_path / 'other'}") == expected
    write(tmp_path / "other/data.yaml", "val: images/val\nnames: [a, b, c, d]")
    message = error_of("eval", detector, "--data", tmp_path / "other")
    assert "4 classes (a, b, c, d), but the model detects 3" in message
    write(tmp_path / "other/data.yaml", "val: images/val\nnames: [blue, green, rouge]")
    message = error_of("eval", detector, "--data", tmp_path / "other")
    assert "the model lacks (rouge), and the model has others (red)" in message


def test_overshoot_is_clipped_and_empty_boxes_are_dropped_in_one_warning(detector, tmp_path):
    write_dataset(tmp_path / "a", val=VAL)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    write(tmp_path / "a/labels/val/0100.txt", "0 0.9 0.5 0.28 0.2\n1 0.5 0.5 0 0.1\n1 1.2 .5 .1 .1")
    write(tmp_path / "b/labels/val/0100.txt", "0 0.88 0.5 0.24 0.2")
    messages = bitflock("eval", detector, "--data", tmp_path / "a").stderr
    (warning,) = [line for line in messages.splitlines() if line.startswith("warning")]
    assert "1 box(es) reached past their image and were clipped, and 2 empty" in warning
    assert figures(detector, tmp_path / "a") == figures(detector, tmp_path / "b")


FAULTS = [
    (
        roboflow_yolo,
        "train/labels/0002.txt",
        "\n",
        "\n0 nan 0.5 0.1 0.1\n",
        "'nan' is not a finite",
    ),
    (roboflow_yolo, "train/labels/0002.txt", "\n", "\n0 0.5 0.5 0.1\n", "it has 4 field(s)"),
    (roboflow_yolo, "train/labels/0002.txt", "\n", "\n3 0.5 0.5 0.1 0.1\n", "from 0 to 2"),
    (roboflow_yolo, "train/labels/0002.txt", "\n", "\n1 48 30 10 10\n", "no fraction"),
    (roboflow_yolo, "data.yaml", "nc: 3", "nc: 4", "nc is 4, but there are 3 names"),
    (voc, "VOCdevkit/VOC2012/Annotations/0002.xml", "<xmin>", "<xmin>x", "<xmin> is 'x"),
    (voc, "VOCdevkit/VOC2012/Annotations/0002.xml", "</ymin>", "</y>", "not valid XML"),
    (coco, "annotations/instances_train2017.json", '"area"', '"area": NaN, "a"', "not valid JSON"),
    (
        coco,
        "annotations/instances_train2017.json",
        '{\n   "id": 1,\n   "image_id": 1',
        '{"image_id": 77',
        "image_id 77",
    ),
    (
        xview,
        "xView_train.geojson",
        '{\n   "geometry"',
        '{"properties": {}}, {"geometry"',
        'no "bounds_imcoords"',
    ),
]


@pytest.mark.parametrize(("layout", "name", "old", "new", "cause"), FAULTS)
def test_a_malformed_label_is_named_with_its_line(
    layout, name, old, new, cause, detector, tmp_path
):
    layout(tmp_path / "data")
    file = tmp_path / "data" / name
    before, after = file.read_text().split(old, 1)
    file.write_text(before + new + after)
    line = before.count("\n") + 1 + new.startswith("\n")
    message = error_of("train", detector, "--data", tmp_path / "data", "--out", tmp_path / "run")
    assert f"'{file}', line {line}: " in message
    assert cause in message
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_without_a_list_of_classes_the_model_sets_their_range(detector, tmp_path):
    bare_yolo_with_the_same_names_in_both_splits(tmp_path)
    write(tmp_path / "labels/val/3.txt", "\n7 0.5 0.5 0.1 0.1")
    assert "3.txt', line 2: class 7 is out of range" in error_of(
        "eval", detector, "--data", tmp_path
    )


def test_distilling_minds_no_labels(detector, tmp_path):
    write(write_images(tmp_path, VAL) / "0100.txt", "a caption, not a box")
    assert inspect(detector, "--data", tmp_path, "task=distill")["data"]["scoring_images"] == 11


UNDO_ORIENTATION = [None, None, "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE"]
UNDO_ORIENTATION += ["ROTATE_90", "TRANSVERSE", "ROTATE_270"]


def save_turned(pixels, path, orientation):
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x112] = orientation
    if orientation > 1:
        image = image.transpose(Image.Transpose[UNDO_ORIENTATION[orientation]])
    image.save(
        path, exif=exif, **({"quality": 100, "subsampling": 0} if path.suffix == ".jpg" else {})
    )


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_images_in_all_orientations_meet_their_labels(suffix, detector, tmp_path):
    for folder, orientations in (("upright", [1] * 8), ("turned", range(1, 9))):
        named = {str(index): VAL["0104"] for index in range(8)}
        write_yolo(tmp_path / folder, named)
        for name, orientation in zip(named, orientations, strict=True):
            save_turned(VAL["0104"][0], tmp_path / folder / (name + suffix), orientation)
    upright = figures(detector, tmp_path / "upright")
    assert upright[1] > 70
    assert figures(detector, tmp_path / "turned") == pytest.approx(
        upright, abs=4 * (suffix == ".jpg")
    )


@pytest.mark.parametrize(("orientation", "turns"), [(6, 1), (8, 3)])
def test_labels_that_were_drawn_on_the_stored_pixels_are_turned(
    orientation, turns, detector, tmp_path
):
    pixels, objects = VAL["0104"]
    stored = []
    for label, left, top, right, bottom in objects:
        mask = np.zeros(pixels.shape[:2])
        mask[top:bottom, left:right] = 1
        rows, columns = np.rot90(mask, turns).nonzero()
        stored.append((label, columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
    write_voc(tmp_path / "turned", {"a": (np.rot90(pixels, turns), stored)})
    save_turned(pixels, tmp_path / "turned/a.png", orientation)
    write_voc(write_images(tmp_path / "upright", {"a": VAL["0104"]}), {"a": VAL["0104"]})
    assert figures(detector, tmp_path / "turned") == figures(detector, tmp_path / "upright")
