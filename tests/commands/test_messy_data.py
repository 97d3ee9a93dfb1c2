"""Files as people really have them."""

import io
import shutil
import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

from support import PLAIN, Net, bitflock, error_of, summary_of, write_pictures

TURNS = Image.Transpose
# By EXIF's number: what makes the stored pixels of the upright ones.
STORING = {
    2: TURNS.FLIP_LEFT_RIGHT,
    3: TURNS.ROTATE_180,
    4: TURNS.FLIP_TOP_BOTTOM,
    5: TURNS.TRANSPOSE,
    6: TURNS.ROTATE_90,
    7: TURNS.TRANSVERSE,
    8: TURNS.ROTATE_270,
}


def encoded(image, form, **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def turned(image, form, number):
    exif = Image.Exif()
    exif[0x112] = number
    return encoded(image.transpose(STORING[number]), form, exif=exif, lossless=True)


def deep_tiff(image):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(file := io.BytesIO(), np.asarray(image).astype(np.uint16) * 257)
    return file.getvalue()


# Each keeps every pixel, and has this extension.
FORMS = [
    (".webp", lambda image: encoded(image, "webp", lossless=True)),
    (".BMP", lambda image: encoded(image, "bmp")),
    (".jpg", lambda image: encoded(image.convert("RGBA"), "png")),
    (".PNG", lambda image: encoded(image.convert("RGBA"), "bmp")),
    (".JPEG", lambda image: turned(image, "webp", 6)),
    (".Tif", deep_tiff),
    (".gif", lambda image: encoded(image, "png")),
    *[(".png", lambda image, number=number: turned(image, "png", number)) for number in STORING],
]


def untidy(text):
    lines = [line.replace(" ", "\t") + " \t" for line in text.splitlines()]
    return "\r\n\r\n".join(["", *lines, ""]).encode("utf-8-sig")


def make_messy(clean, messy, pictures, targets="none"):
    """A copy whose `pictures` and `targets`, which are patterns, mean what they did."""
    shutil.copytree(clean, messy)
    (elsewhere := messy.parent / "elsewhere").mkdir()
    for index, file in enumerate(sorted(messy.glob(pictures))):
        suffix, encode = FORMS[index % len(FORMS)]
        content = encode(Image.open(file))
        file.unlink()
        if index % 4 == 0:
            (elsewhere / str(index)).write_bytes(content)
            file.with_suffix(suffix).symlink_to(elsewhere / str(index))
        else:
            file.with_suffix(suffix).write_bytes(content)
    for file in sorted(messy.glob(targets))[::2]:
        mask = Image.open(file).convert("P")
        mask.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
        file.write_bytes(encoded(mask, "bmp"))
    for file in messy.rglob("*.txt"):
        file.write_bytes(untidy(file.read_text()))
    picture = next(clean.glob(pictures)).read_bytes()
    for folder in [messy, *(path for path in messy.rglob("*") if path.is_dir())]:
        for name in ("._0.png", ".thumbnails/0.png", "__MACOSX/0.png", "@eaDir/0.png", "Thumbs.db"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(picture)
        for name in (".DS_Store", "desktop.ini", "LICENSE"):
            (folder / name).write_text("BM is how this text begins")
    return messy


def add_damage(folder):
    jpeg = encoded(Image.effect_noise((64, 64), 50), "jpeg")
    contents = {"half.jpg": jpeg[: len(jpeg) // 2], "empty.png": b"", "page.webp": b"<html>"}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    (folder / "gone.png").symlink_to("nowhere")
    return [*contents, "gone.png"]


def assert_same_model(model, clean, messy, damaged, tmp_path):
    (tmp_path / "recipe.yaml").write_text("stages:\n  - train\n  - qat\ntrain.steps: 3\n")
    (tmp_path / "untidy.yaml").write_bytes(untidy("stages:\n - train\n - qat\ntrain.steps: 3"))
    inputs = ["--model", model, "--data"]
    bitflock("run", tmp_path / "recipe.yaml", *inputs, clean, "--out", tmp_path / "a")
    command = ["run", tmp_path / "untidy.yaml", *inputs, messy, "--workers=3", "--out"]
    refusal = error_of(*command, tmp_path / "b")
    assert any(name in refusal for name in damaged)
    messages = bitflock(*command, tmp_path / "b", "data.on_error=skip").stderr
    skipped = (tmp_path / "b/skipped.txt").read_text()
    assert len(skipped.splitlines()) == len(damaged)
    assert all(name in skipped and name in messages for name in damaged)
    assert (tmp_path / "b/model.onnx").read_bytes() == (tmp_path / "a/model.onnx").read_bytes()
    assert summary_of(tmp_path / "b")["metrics"] == summary_of(tmp_path / "a")["metrics"]


def test_messy_class_folders_give_the_same_model(model, tmp_path):
    classes = ["écarlate", "bleu", "vert"]
    for split, count in (("train", 43), ("val", 21)):
        write_pictures(tmp_path / "clean" / split, count, count, classes)
    (tmp_path / "clean/classes.txt").write_text("\n".join(classes))
    messy = make_messy(tmp_path / "clean", tmp_path / "my données $(x)", "*/*/*.png")
    (messy / "train/écarlate").rename(messy / unicodedata.normalize("NFD", "train/écarlate"))
    next(messy.glob("train/vert/005.*")).rename(messy / "train/vert/005")
    (messy / "train/vert/loop").symlink_to(".")
    assert_same_model(model, tmp_path / "clean", messy, add_damage(messy / "train/bleu"), tmp_path)


def test_messy_boxes_give_the_same_model(detector, box_data, tmp_path):
    messy = make_messy(box_data, tmp_path / "my données", "images/*/*.png")
    (messy / "data.yaml").write_bytes(
        untidy("train: images/train\nval: images/val\nnames:\n 0: blue\n 1: green\n 2: red")
    )
    (messy / "labels/train/half.txt").write_text("0 0.5 0.5 0.2 0.2")
    (messy / "labels/train/empty.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert_same_model(detector, box_data, messy, add_damage(messy / "images/train"), tmp_path)


def test_messy_masks_give_the_same_model(segmenter, map_data, tmp_path):
    messy = make_messy(map_data, tmp_path / "my données", "*/images/*.png", "*/masks/*.png")
    shutil.copy(map_data / "val/images/2000.png", messy / "val/images/extra.png")
    (messy / "val/masks/extra.png").write_bytes((map_data / "val/masks/2000.png").read_bytes()[:60])
    assert_same_model(segmenter, map_data, messy, ["masks/extra.png"], tmp_path)


def test_predict_skips_too_and_a_folder_of_nothing_but_damage_is_refused(model, data, tmp_path):
    (tmp_path / "in").mkdir()
    add_damage(tmp_path / "in")
    command = ["predict", model, tmp_path / "in", "--out", tmp_path / "out", "data.on_error=skip"]
    assert "no image of 'all' can be read" in error_of(*command)
    shutil.copy(data / "val/red/002.png", tmp_path / "in")
    assert bitflock(*command).stdout.count("%)") == 1
    (tmp_path / "cat.jpg").write_bytes(encoded(Image.new("P", (4, 4)), "gif"))
    assert "it is a GIF file" in error_of("predict", model, tmp_path / "cat.jpg", "--out", tmp_path)


def bitmap(bits, coding, extra, pixels, height=6):
    header = struct.pack("<IiiHHI12xI4x", 40, 7, height, 1, bits, coding, 16 * (bits <= 8)) + extra
    return b"BM" + struct.pack("<I4xI", 0, 14 + len(header)) + header + pixels


def test_bmp_and_webp_files_are_read_as_pillow_does(tmp_path):
    random = np.random.default_rng(0)
    photo = Image.fromarray(random.integers(0, 256, (6, 7, 3), np.uint8))
    palette, noise = random.bytes(64), random.bytes(200)
    files = [encoded(photo.convert(mode), "bmp") for mode in ("1", "L", "P", "RGB", "RGBA")]
    files += [encoded(photo, "webp"), turned(photo, "webp", 8)]
    files += [
        bitmap(4, 0, palette, noise),
        bitmap(16, 0, b"", noise),
        bitmap(24, 0, b"", noise, height=-6),
        bitmap(16, 3, struct.pack("<3I", 0xF800, 0x7E0, 0x1F), noise),
        bitmap(8, 1, palette, bytes([4, 9, 0, 3, 1, 2, 3, 0, 0, 0] * 6 + [0, 1])),
        bitmap(4, 2, palette, bytes([3, 0x5A, 0, 4, 0x12, 0x34, 0, 0] * 6 + [0, 1])),
        b"BM" + struct.pack("<I4xII4H", 0, 26, 12, 7, 6, 1, 24) + noise,
    ]
    (tmp_path / "in").mkdir()
    for index, content in enumerate(files):
        (tmp_path / f"in/{index}.bmp").write_bytes(content)
    net = Net(("N", 3, 6, 7))
    model = net.save(tmp_path / "identity.onnx", net.node("Identity", "x"))
    bitflock("predict", model, tmp_path / "in", "--out", tmp_path, *PLAIN)
    for index, content in enumerate(files):
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
        seen = np.load(next(tmp_path.glob(f"{index}_*.npy")))[0].transpose(1, 2, 0) * 255
        np.testing.assert_array_equal(np.rint(seen), expected, err_msg=str(index))
