"""TIFF files, and images that are cut into tiles and chips."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from boxes import as_coco, detections, judged, scene, small_cfg, write, write_xview
from support import PLAIN, Net, bitflock, error_of, evaluate, run_stage

PIXELS = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
WIDE = PIXELS.astype(np.uint16) * 257
SAVERS = {
    "strips": lambda path: tifffile.imwrite(path, PIXELS, rowsperstrip=7),
    "one strip": lambda path: tifffile.imwrite(path, PIXELS, rowsperstrip=150, compression="zlib"),
    "tiles": lambda path: tifffile.imwrite(path, PIXELS, tile=(32, 48), compression="zlib"),
    "big-endian 16 bits": lambda path: tifffile.imwrite(path, WIDE, byteorder=">", tile=(16, 16)),
    "planes": lambda path: tifffile.imwrite(
        path, WIDE.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", rowsperstrip=9
    ),
    "five bands": lambda path: tifffile.imwrite(
        path, np.dstack([WIDE, WIDE[..., :2]]), photometric="minisblack", planarconfig="contig"
    ),
    "floats": lambda path: tifffile.imwrite(
        path, PIXELS / np.float32(255), photometric="rgb", bigtiff=True
    ),
    "lzw with alpha": lambda path: (
        Image.fromarray(PIXELS).convert("RGBA").save(path, compression="tiff_lzw")
    ),
    "jpeg": lambda path: Image.fromarray(PIXELS).convert("YCbCr").save(path, compression="jpeg"),
    "palette": lambda path: Image.fromarray(PIXELS).convert("P").save(path, tiffinfo={278: 8}),
    "one bit": lambda path: Image.fromarray(PIXELS).convert("1").save(path, tiffinfo={278: 8}),
    "gray": lambda path: Image.fromarray(PIXELS).convert("L").save(path),
}


def as_read(path, folder, *settings):
    net = Net(("N", 3, 150, 200))
    model = net.save(folder / "same.onnx", net.node("Relu", "x"))
    bitflock("predict", model, path, "--out", folder / "read", *PLAIN, *settings)
    return np.rint(np.load(next((folder / "read").glob("*.npy")))[0].transpose(1, 2, 0) * 255)


@pytest.mark.parametrize("kind", SAVERS)
def test_a_tiff_gives_its_pixels_whole_and_in_tiles(kind, detector, tmp_path):
    SAVERS[kind](tmp_path / "1.tif")
    lossy = kind in ("jpeg", "palette", "one bit", "gray")
    pixels = np.asarray(Image.open(tmp_path / "1.tif").convert("RGB")) if lossy else PIXELS
    read = as_read(tmp_path / "1.tif", tmp_path)
    assert np.abs(read - pixels).max() <= (kind == "jpeg")
    Image.fromarray(read.astype(np.uint8)).save(tmp_path / "1.png")
    found = [
        [
            (entry["bbox"], entry["score"])
            for entry in detections(
                detector, tmp_path / name, tmp_path / "out", "detect.tile=70", "detect.confidence=0"
            )
        ]
        for name in ("1.tif", "1.png")
    ]
    assert len(found[0]) > 100
    assert found[0] == found[1]


def test_white_may_lie_below_the_highest_value(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.rint(PIXELS / 255 * 2047).astype(np.uint16))
    assert (as_read(tmp_path / "a.tif", tmp_path, "data.white=2047") == PIXELS).all()


@pytest.mark.parametrize("kept", [6, 20000])
def test_a_cut_tiff_is_named(kept, detector, tmp_path):
    SAVERS["tiles"](tmp_path / "a.tif")
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:kept])
    message = error_of("predict", detector, tmp_path / "a.tif", "--out", tmp_path / "out")
    assert f"cannot decode image '{tmp_path / 'a.tif'}'" in message


def write_scene(folder, width, height, seed):
    named = {"1": scene(np.random.default_rng(seed), width * height // 2500, width, height)}
    write_xview(folder / "labels.geojson", named, ".tif")
    tifffile.imwrite(folder / "1.tif", named["1"][0], tile=(64, 64), compression="zlib")
    return named


@pytest.mark.parametrize("overlap", [0.1, 0.4])
def test_an_object_on_a_seam_is_found_once(overlap, detector, tmp_path):
    """With the small overlap, many objects lie whole in no tile."""
    named = write_scene(tmp_path, 2600, 200, 3)
    settings = [f"detect.overlap={overlap}", "detect.class_ids=[11,18,73]"]
    found = detections(detector, tmp_path / "1.tif", tmp_path / "out", *settings)
    ap50, ap, *_ = judged(as_coco(named), found, most=10000)
    assert ap50 > 85
    sure = sum(entry["score"] > 0.3 for entry in found)
    assert sure == pytest.approx(len(named["1"][1]), rel=0.15)
    metrics = evaluate(detector, tmp_path, *settings, "--workers=3")
    assert [metrics["ap50"], metrics["ap"], metrics["images"]] == pytest.approx([ap50, ap, 1])


def test_a_large_image_trains_by_chips(tmp_path):
    write_scene(tmp_path / "data/train", 2600, 300, 1)
    write_scene(tmp_path / "data/val", 400, 300, 2)
    cfg = write(tmp_path / "small.cfg", small_cfg())
    settings = ["train.steps=250", "train.lr=0.01", "train.sampling=balanced"]
    settings += ["data.augment=[affine,turn,vflip]", "data.rotation=10", "data.shear=3"]
    settings += ["train.precision=float32"]
    summary = run_stage("train", cfg, tmp_path / "data", tmp_path / "run", *settings)
    assert summary["metrics"]["ap50"] > 80
    assert list(summary["metrics"]["classes"]) == ["Fixed-wing Aircraft", "Small Car", "Building"]

    bitflock(
        "predict",
        tmp_path / "run/model.onnx",
        tmp_path / "data/val",
        "--out",
        tmp_path / "out",
        "detect.write=xview",
    )
    lines = np.loadtxt(tmp_path / "out/xview/1.tif.txt")
    (entry,) = json.loads((tmp_path / "out/predictions.json").read_text())["predictions"]
    assert np.abs(lines[:, :4] - [found["box"] for found in entry["objects"]]).max() <= 0.5
    assert set(lines[:, 4]) == {11, 18, 73}


def test_the_picture_of_a_large_image_is_shrunk(detector, tmp_path):
    pixels = np.zeros((100, 9000), np.uint8)
    pixels[50:] = 200
    tifffile.imwrite(tmp_path / "a.tif", pixels, rowsperstrip=4)
    bitflock(
        "predict", detector, tmp_path / "a.tif", "--out", tmp_path / "out", "detect.confidence=1"
    )
    picture = np.asarray(Image.open(tmp_path / "out/pictures/a.jpg"))
    assert picture.shape == (34, 3000, 3)
    assert [picture[:14].mean(), picture[20:].mean()] == pytest.approx([0, 200], abs=3)
