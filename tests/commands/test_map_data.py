"""The layouts and files in which people keep masks and depth maps."""

import numpy as np
import onnx
import pytest
from PIL import Image, ImageFilter

from boxes import write
from maps import (
    COLOURS,
    HEIGHT,
    NAMES,
    WIDTH,
    as_input,
    ious,
    save,
    save_segmenter,
    scenes,
    write_scenes,
)
from support import PLAIN, Net, error_of, evaluate, inspect, run_in_onnxruntime, run_stage

SPLITS = {"train": scenes(5, 7), "val": scenes(3, 8)}
MASKS = np.stack([parts["masks"] for parts in SPLITS["val"].values()])
VOC = np.uint8([(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0), *[(224, 224, 192)] * 252])
OWN = np.uint8([*COLOURS, *[(0, 0, 0)] * 252])


@pytest.fixture(scope="module")
def blunt(tmp_path_factory):
    """Untrained, so that a wrong pairing or class shows in its score."""
    return save_segmenter(tmp_path_factory.mktemp("blunt") / "model.onnx")


def assert_scores(model, data, *settings, masks=MASKS, classes=4):
    found = run_in_onnxruntime(model, as_input(SPLITS["val"])).argmax(1)
    metrics = evaluate(model, data, *PLAIN, *settings)
    assert [metrics["miou"], metrics["images"]] == pytest.approx(
        [ious(found, masks, classes).mean(), 3], abs=1e-3
    )
    return metrics


def lay_out(
    root, images="images/SPLIT/{}.png", masks="masks/SPLIT/{}.png", convert=lambda mask: mask
):
    for split, named in SPLITS.items():
        converted = {
            name: parts | {"masks": convert(parts["masks"])} for name, parts in named.items()
        }
        write_scenes(
            root,
            converted,
            images=images.replace("SPLIT", split),
            masks=masks.replace("SPLIT", split),
        )
    return root


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("SPLIT/{}.png", "SPLITannot/{}.png"),
        ("SPLIT/{}.png", "SPLIT_labels/{}_L.png"),
        ("img_dir/SPLIT/{}.png", "ann_dir/SPLIT/{}.PNG"),
        ("My Segmentation/SPLIT/{}.png", "My Segmentation/SPLIT/{}_mask.png"),
        ("SPLIT/rgb/image_{}.png", "SPLIT/gt/label_{}.tif"),
        ("SPLIT/{}/frames/0.png", "SPLIT/{}/masks/0.png"),
    ],
)
def test_paired_folders(images, masks, blunt, tmp_path):
    assert_scores(blunt, lay_out(tmp_path, images, masks))


@pytest.mark.parametrize(
    "line",
    [
        "a b/{0}.png b/{0}.png\n",
        "/SegNet/CamVid/a b/{0}.png\t/SegNet/CamVid/b/{0}.png\r\n",
        "a b\\{0}.png,./b/{0}.png\n\n",
    ],
)
def test_lists_of_pairs(line, blunt, tmp_path):
    lay_out(tmp_path, "a b/{}.png", "b/{}.png")
    for split, named in SPLITS.items():
        write(tmp_path / f"{split}.txt", "\ufeff" + "".join(map(line.format, named)))
    assert_scores(blunt, tmp_path)
    assert_scores(blunt, tmp_path / "val.txt")
    (tmp_path / "b/8001.png").unlink()
    assert "8001.png', which is not in" in error_of("eval", blunt, "--data", tmp_path)


def with_palette(mask, colours=VOC):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def test_pascal_voc(blunt, tmp_path):
    root = lay_out(
        tmp_path / "VOC2012", "JPEGImages/{}.png", "SegmentationClass/{}.png", with_palette
    )
    lay_out(root, "JPEGImages/{}.png", "SegmentationObject/{}.png", lambda mask: mask // 2)
    save(root / "JPEGImages/other.jpg", OWN[MASKS[0]])
    for split, named in SPLITS.items():
        write(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(named))
        write(root / f"ImageSets/Main/{split}.txt", "other")
    assert_scores(blunt, tmp_path)
    assert_scores(blunt, root / "ImageSets/Segmentation/val.txt")


def test_cityscapes_label_ids_become_train_ids(tmp_path):
    ids, trained = np.uint8([7, 23, 26, 33, *[4] * 252]), np.uint8([0, 10, 13, 18, *[255] * 252])
    images = "leftImg8bit/SPLIT/ulm/ulm_{}_000019_leftImg8bit.png"
    for kind, convert in (
        ("labelIds", ids.take),
        ("instanceIds", np.flipud),
        ("color", OWN.__getitem__),
    ):
        lay_out(
            tmp_path / "data",
            images,
            f"gtFine/SPLIT/ulm/ulm_{{}}_000019_gtFine_{kind}.png",
            convert,
        )
    model = save_segmenter(tmp_path / "model.onnx", 19)
    assert (
        "sky"
        in assert_scores(model, tmp_path / "data", masks=trained[MASKS], classes=19)["classes"]
    )


ROWS = [(name, *colour) for name, colour in zip([*NAMES, "Void"], OWN[:5], strict=True)]
FORMS = {
    "16 bits": (lambda mask: mask.astype(np.uint16), None, ""),
    "gray as colour": (lambda mask: Image.fromarray(mask).convert("RGBA"), None, ""),
    "palette": (lambda mask: with_palette(mask, OWN), None, ""),
    "VOC's colours": (VOC.__getitem__, None, ""),
    "CamVid's void": (
        lambda mask: mask.clip(0, 4),
        "classes.txt",
        "\n".join([*NAMES, "Unlabelled"]),
    ),
    "csv": (
        OWN.__getitem__,
        "class_dict.csv",
        "name,r,g,b\r\n" + "".join("{},{}, {}, {}\r\n".format(*row) for row in ROWS),
    ),
    "other columns": (
        OWN.__getitem__,
        "class_dict.csv",
        "B;G;Name;R;Seen\r" + "".join("{3};{2};{0};{1};7\r".format(*row) for row in ROWS),
    ),
    "CamVid's colours": (
        OWN.__getitem__,
        "label_colors.txt",
        "".join("{1} {2} {3}\t{0}\n".format(*row) for row in ROWS),
    ),
    "CVAT": (
        lambda mask: Image.fromarray(OWN[mask]).quantize(),
        "labelmap.txt",
        "# label:color_rgb:parts:actions\n"
        + "".join("{}:{},{},{}::\n".format(*row) for row in ROWS),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_masks(form, blunt, tmp_path):
    convert, table, text = FORMS[form]
    lay_out(tmp_path, convert=convert)
    if table:
        write(tmp_path / table, text)
    assert list(assert_scores(blunt, tmp_path)["classes"]) == (NAMES if table else list("0123"))


@pytest.mark.parametrize(
    ("convert", "settings", "classes"),
    [
        (lambda mask: mask, [], '["0","1","2","3"]'),
        (lambda mask: mask.clip(0, 11), ["data.ignore=11"], '["0","1","2","3"]'),
        (lambda mask: 255 * (mask == 1).astype(np.uint8), [], '["0","1"]'),
        (OWN.__getitem__, [], '["#000000","#2828e6","#28e628","#646464","#e62828"]'),
    ],
)
def test_a_built_in_model_counts_the_classes(convert, settings, classes, tmp_path):
    data = lay_out(tmp_path / "data", convert=convert)
    summary = run_stage(
        "train", "zoo:deeplabv3lite", data, tmp_path / "run", "train.steps=1", *settings
    )
    assert inspect(tmp_path / "run/model.onnx")["metadata"]["bitflock.classes"] == classes
    assert evaluate(tmp_path / "run/model.onnx", data) == summary["metrics"]


def test_masks_may_count_from_one(blunt, tmp_path):
    def shifted(ignored):
        return lambda mask: np.where(mask == 255, ignored, mask + 1).astype(np.uint8)

    assert_scores(blunt, lay_out(tmp_path, convert=shifted(255)))
    lay_out(tmp_path, convert=shifted(0))
    assert "start at 1" in error_of("eval", blunt, "--data", tmp_path, *PLAIN)
    assert_scores(blunt, tmp_path, "data.ignore=0")
    write(tmp_path / "classes.txt", "\n".join(["unlabelled", *NAMES]))
    assert list(assert_scores(blunt, tmp_path)["classes"]) == NAMES


def blurred(mask):
    return Image.fromarray(255 * (mask % 255 > 0).astype(np.uint8)).filter(ImageFilter.BoxBlur(1))


def test_soft_edges_are_cut_at_the_middle(tmp_path):
    model = save_segmenter(tmp_path / "model.onnx", 2)
    masks = np.stack([np.asarray(blurred(mask)) > 127 for mask in MASKS])
    assert_scores(
        model, data := lay_out(tmp_path / "data", convert=blurred), masks=masks, classes=2
    )
    run_stage("train", "zoo:deeplabv3lite", data, tmp_path / "run", "train.steps=1")
    assert inspect(tmp_path / "run/model.onnx")["metadata"]["bitflock.classes"] == '["0","1"]'


def test_a_mask_may_be_drawn_on_a_transparent_ground(tmp_path):
    def drawn(mask):
        return np.dstack([0 * mask] * 3 + [255 * (mask == 1).astype(np.uint8)])

    model = save_segmenter(tmp_path / "model.onnx", 2)
    assert_scores(model, lay_out(tmp_path / "data", convert=drawn), masks=MASKS == 1, classes=2)


def test_gray_levels_need_a_table(blunt, tmp_path):
    data = lay_out(tmp_path / "data", convert=lambda mask: np.where(mask == 255, 250, 60 * mask))
    command = ["train", "zoo:deeplabv3lite", "--data", data, "--out", tmp_path / "run"]
    assert "0, 60, 120, 180, 250, which look like gray levels" in error_of(*command)
    grays = zip([*NAMES, "void"], [0, 60, 120, 180, 250], strict=True)
    write(data / "classes.txt", "".join(f"{name} {g} {g} {g}\n" for name, g in grays))
    assert_scores(blunt, data)


def test_classes_go_to_the_outputs_of_their_names(blunt, tmp_path):
    model = onnx.load(blunt)
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(NAMES)))})
    onnx.save(model, named := tmp_path / "named.onnx")
    data = lay_out(tmp_path / "data", convert=lambda mask: np.where(mask == 255, 255, 3 - mask))
    write(data / "classes.txt", "\n".join(NAMES[::-1]).title())
    assert list(assert_scores(named, data)["classes"]) == NAMES
    write(data / "classes.txt", "crimson\ngreen\nblue\nground")
    assert "the class 'crimson'" in error_of("eval", named, "--data", data, *PLAIN)


def test_masks_that_pair_with_no_image_are_refused(blunt, tmp_path):
    data = lay_out(tmp_path, masks="masks/SPLIT/m{}.png")
    assert "8 targets belong to no image" in error_of("eval", blunt, "--data", data, *PLAIN)
    assert evaluate(blunt, data / "images", *PLAIN, "task=distill") == {"images": 3}


def test_a_palette_mask_keeps_its_numbers_when_it_is_halved(blunt, tmp_path):
    losses = []
    for name, convert in (
        ("plain", lambda mask: mask),
        ("twice", lambda mask: with_palette(mask.repeat(2, 0).repeat(2, 1))),
    ):
        run_stage(
            "train",
            blunt,
            lay_out(tmp_path / name, convert=convert),
            tmp_path / name / "run",
            "train.steps=3",
        )
        losses.append((tmp_path / name / "run/metrics.jsonl").read_text())
    assert losses[0] == losses[1]


def test_the_lists_of_another_task_are_passed_over(blunt, tmp_path):
    write_scenes(tmp_path, SPLITS["val"], images="val/{}.png")
    write(tmp_path / "val.txt", "elsewhere.png 7")
    assert evaluate(blunt, tmp_path) == {"images": 3}


def test_a_named_head_reads_its_own_folder(blunt, tmp_path):
    lay_out(tmp_path, convert=np.flipud)
    assert_scores(
        blunt, lay_out(tmp_path, masks="Lanes/SPLIT/{}.png"), "dense.heads=[lanes=segmentation]"
    )


DRIVE = "2011_09_26_drive_{}_sync"


@pytest.mark.parametrize(
    ("images", "depth"),
    [
        (
            f"raw/2011_09_26/{DRIVE}/image_02/data/0000000005.png",
            f"data_depth_annotated/val/{DRIVE}/proj_depth/groundtruth/image_02/0000000005.png",
        ),
        (
            f"image/{DRIVE}_image_0000000005_image_02.png",
            f"groundtruth_depth/{DRIVE}_groundtruth_depth_0000000005_image_02.png",
        ),
    ],
)
def test_kitti(images, depth, tmp_path):
    named = SPLITS["val"]
    data = write_scenes(tmp_path / "data", named, images=images, depth=depth)
    others = {
        "previous": images.replace("image_02", "image_03"),
        "masks": depth.replace("groundtruth", "velodyne_raw"),
    }
    write_scenes(data, named, **others)
    net = Net(("N", 3, HEIGHT, WIDTH))
    model = net.save(
        tmp_path / "model.onnx", net.node("Conv", "x", net.constant(np.full((1, 3, 1, 1), 20)))
    )
    truth = np.stack([parts["depth"] for parts in named.values()]) / 256
    ratios = run_in_onnxruntime(model, as_input(named))[:, 0][truth > 0] / truth[truth > 0]
    expected = {
        "depth_accuracy": 100 * np.mean(np.maximum(ratios, 1 / ratios) < 1.25),
        "depth_error": 100 * np.abs(ratios - 1).mean(),
        "images": 3,
    }
    assert evaluate(model, data, *PLAIN) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("pixels", "suffix", "cause"),
    [
        (np.full((HEIGHT, WIDTH), 7, np.uint8), "png", "has label 7, but the classes are 0 to 3"),
        (np.full((HEIGHT, WIDTH, 3), (1, 2, 3), np.uint8), "png", "has the colour 1,2,3"),
        (MASKS[0].T, "png", "is 32 x 48 pixels, which does not fit its image's 48 x 32"),
        (MASKS[0], "jpg", "is a JPEG file"),
    ],
)
def test_a_faulty_mask_is_named_before_training(pixels, suffix, cause, blunt, tmp_path):
    data = lay_out(tmp_path / "data")
    (data / "masks/train/7002.png").unlink()
    file = save(data / f"masks/train/7002.{suffix}", pixels)
    assert f"'{file}' {cause}" in error_of(
        "train", blunt, "--data", data, "--out", tmp_path / "run", "--workers=2"
    )
    assert not (tmp_path / "run/metrics.jsonl").exists()
