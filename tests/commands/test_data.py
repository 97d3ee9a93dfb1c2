import gzip
import json
import shutil
import struct

import numpy as np
import pytest
from PIL import Image

from support import PLAIN, Net, attempt, bitflock, error_of, evaluate, run_stage, write_pictures


def inputs_for(files, shape, folder, *settings):
    """What the model is shown of each file, as levels from 0 to 255."""
    net = Net(("N", *shape))
    model = net.save(folder / "identity.onnx", net.node("Identity", "x"))
    bitflock("predict", model, *files, "--out", folder / "seen", *PLAIN, *settings)
    return [np.load(next((folder / "seen").glob(f"{file.stem}_*")))[0] * 255 for file in files]


def assert_shows(shown, image, tolerance=0):
    expected = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    np.testing.assert_allclose(shown, expected, atol=tolerance + 1e-3)


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    files = [tmp_path / f"photo{index}.{'jpg' if index % 2 else 'png'}" for index in range(24)]
    for file in files:
        Image.fromarray(random.integers(0, 256, (*random.integers(1, 200, 2), 3), np.uint8)).save(
            file
        )
    return files


def test_stretching_is_pillows_bilinear(photos, tmp_path):
    for file, shown in zip(
        photos, inputs_for(photos, (3, 40, 57), tmp_path, "data.resize=stretch"), strict=True
    ):
        image = Image.open(file)
        assert_shows(shown, image.resize((57, 40), Image.BILINEAR), tolerance=1)
        # Exact, but for the order of the two passes, which Pillow 13 swaps for tall images.
        narrow = image.resize((57, image.height), Image.BILINEAR)
        assert_shows(shown, narrow.resize((57, 40), Image.BILINEAR))


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_cropping_is_torchvisions(mode, photos, tmp_path):
    transforms = pytest.importorskip("torchvision.transforms")
    fit = transforms.Compose([transforms.Resize(37), transforms.CenterCrop(32)])
    for file, shown in zip(photos, inputs_for(photos, (len(mode), 32, 32), tmp_path), strict=True):
        assert_shows(shown, fit(Image.open(file).convert(mode)), tolerance=1)


def test_a_letterbox_keeps_the_shape_between_gray_bars(tmp_path):
    Image.new("RGB", (64, 32), (10, 20, 30)).save(tmp_path / "wide.png")
    (shown,) = inputs_for(
        [tmp_path / "wide.png"], (3, 16, 16), tmp_path, "data.resize=letterbox", "data.channels=bgr"
    )
    expected = Image.new("RGB", (16, 16), (114, 114, 114))
    expected.paste((30, 20, 10), (0, 4, 16, 12))
    assert_shows(shown, expected)


def test_pixel_formats_show_the_same_picture(tmp_path):
    ramp = Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (8, 1)))
    images = {f"{mode}.png": ramp.convert(mode) for mode in ("RGB", "L", "LA", "RGBA", "P")}
    images["deep.png"] = Image.fromarray(np.asarray(ramp).astype(np.uint16) * 257)
    images |= {"ink.jpg": ramp.convert("RGB").convert("CMYK"), "gray.jpg": ramp}
    for name, image in images.items():
        image.save(tmp_path / name, quality=98, progressive=True)
    shown = inputs_for([tmp_path / name for name in images], (3, 8, 256), tmp_path)
    for name, pixels in zip(images, shown, strict=True):
        assert_shows(pixels, ramp.convert("RGB"), tolerance=3 if name.endswith("jpg") else 0)


@pytest.fixture
def colour_model(tmp_path):
    """Scores red, green and blue, in that order."""
    net = Net()
    return net.save(
        tmp_path / "colour.onnx", net.node("Flatten", net.node("GlobalAveragePool", "x"))
    )


@pytest.mark.parametrize("workers", [1, 3, 4, 11])
def test_every_image_counts_once(workers, colour_model, tmp_path):
    data = write_pictures(tmp_path / "data/val", 10).parent
    (data / "classes.txt").write_text("red\ngreen\nblue\n")
    for wrong in (data / "val/red").iterdir():
        wrong.rename(data / "val/blue" / wrong.name)
    metrics = evaluate(colour_model, data, "train.slice=2", f"--workers={workers}")
    assert metrics == {"top1": 70, "top5": 100, "images": 10}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_class_list_fixes_the_order(encoding, colour_model, tmp_path):
    data = write_pictures(tmp_path / "data/test", 4, classes=["bleu foncé", "vert"]).parent
    (data / "classes.txt").write_bytes("rouge\r\n\r\nvert \r\nbleu foncé".encode(encoding))
    assert evaluate(colour_model, data)["top1"] == 100
    assert evaluate(colour_model, data / "test")["top1"] == 100
    (data / "test/vert").rename(data / "test/verte")
    assert "class folder 'verte'" in attempt("eval", colour_model, "--data", data).stderr


def test_a_class_list_in_another_encoding_is_refused(colour_model, tmp_path):
    data = write_pictures(tmp_path / "data", 3, classes=["foncé", "vert", "rouge"])
    (data / "classes.txt").write_bytes("rouge\nvert\nfoncé".encode("latin-1"))
    message = error_of("eval", colour_model, "--data", data, *PLAIN)
    assert "classes.txt" in message
    assert "UTF-8" in message


def test_litter_and_links_change_nothing(model, data, tmp_path):
    messy = shutil.copytree(data, tmp_path / "my data: é")
    (messy / "train/.ipynb_checkpoints").mkdir()
    for litter in ("train/red/._002.png", "train/red/Thumbs.db", "train/notes.txt"):
        (messy / litter).write_text("litter")
    (messy / "train/red/002.png").rename(messy / "train/red/002.JPG")
    (messy / "train/red/loop").symlink_to(".")
    (messy / "val").rename(tmp_path / "elsewhere")
    (messy / "Validation").symlink_to(tmp_path / "elsewhere")
    for name, folder in (("clean", data), ("messy", messy)):
        run_stage("train", model, folder, tmp_path / name, "train.steps=2", "--workers=2")
    assert (tmp_path / "messy/model.onnx").read_bytes() == (
        tmp_path / "clean/model.onnx"
    ).read_bytes()


def test_without_a_validation_split_one_is_held_out(model, data, tmp_path):
    result = bitflock(
        "train",
        model,
        "--data",
        data / "train",
        "--out",
        tmp_path,
        "train.epochs=1",
        "train.batch=1",
        "seed=5",
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert "4 of the 43 training images are held out" in result.stderr
    assert (summary["steps"], summary["metrics"]["images"]) == (39, 4)
    assert (
        evaluate(tmp_path / "model.onnx", data / "train", "eval.split=holdout")
        == summary["metrics"]
    )
    assert evaluate(tmp_path / "model.onnx", data / "train")["images"] == 43


def test_a_plain_folder_needs_no_labels(model, data, tmp_path):
    (tmp_path / "photos").mkdir()
    for file in data.glob("train/*/*.png"):
        shutil.copy(file, tmp_path / "photos")
    summary = run_stage(
        "qat",
        model,
        tmp_path / "photos",
        tmp_path / "run",
        "train.steps=2",
        f"data.val={data}/val/red",
    )
    assert summary["metrics"].keys() == {"agreement", "sqnr", "images"}
    assert summary["metrics"]["images"] == 7


def write_idx(path, array, opener):
    with opener(path, "wb") as file:
        file.write(
            struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        )


@pytest.mark.parametrize(("suffix", "opener"), [("", open), (".gz", gzip.open)])
def test_idx_files_are_read_like_the_same_pictures_in_folders(suffix, opener, tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "idx").mkdir()
    for prefix, split in (("train", "train"), ("t10k", "test")):
        pixels = random.integers(0, 256, (20, 12, 10), np.uint8)
        labels = np.arange(20, dtype=np.uint8) // 5
        write_idx(tmp_path / f"idx/{prefix}-images-idx3-ubyte{suffix}", pixels, opener)
        write_idx(tmp_path / f"idx/{prefix}-labels-idx1-ubyte{suffix}", labels, opener)
        for index, label in enumerate(labels):
            (tmp_path / f"png/{split}/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[index]).save(tmp_path / f"png/{split}/{label}/{index:02}.png")
    for kind in ("idx", "png"):
        run_stage(
            "train", "zoo:resnet20", tmp_path / kind, tmp_path / f"from-{kind}", "train.steps=2"
        )
    trained = tmp_path / "from-idx/model.onnx"
    assert trained.read_bytes() == (tmp_path / "from-png/model.onnx").read_bytes()
    facts = json.loads(bitflock("inspect", trained, "--data", tmp_path / "idx", "--json").stdout)
    assert (facts["inputs"][0]["shape"], facts["data"]["classes"]) == (["N", 1, 12, 10], 4)

    damaged = tmp_path / f"idx/t10k-images-idx3-ubyte{suffix}"
    damaged.write_bytes(damaged.read_bytes()[:1000])
    result = attempt("eval", trained, "--data", tmp_path / "idx")
    assert result.returncode == 2
    assert f"{damaged}': the file is truncated" in result.stderr


def test_training_decodes_a_large_jpeg_at_the_least_size_that_covers_the_input(tmp_path):
    """The first loss depends only on what the model is shown. Pillow's draft is the judge."""
    noise = np.random.default_rng(0).integers(0, 256, (72, 152, 3), np.uint8)
    for kind in ("jpg", "png"):
        (tmp_path / kind).mkdir()
    Image.fromarray(noise).save(tmp_path / "jpg/0.jpg")
    with Image.open(tmp_path / "jpg/0.jpg") as image:
        image.draft("RGB", (18, 18))  # 16 over the crop ratio
        assert image.size == (38, 18)
        image.save(tmp_path / "png/0.png")
    student, teacher = Net(), Net()
    student.save(tmp_path / "student.onnx", student.conv("x", 3, 4, "conv", gain=1))
    teacher.save(tmp_path / "teacher.onnx", teacher.node("Relu", teacher.conv("x", 3, 4, "conv")))
    settings = [f"train.teacher={tmp_path}/teacher.onnx", "train.steps=1", "eval.split=train"]
    logs = []
    for kind in ("jpg", "png"):
        out = tmp_path / f"{kind} run"
        run_stage("train", tmp_path / "student.onnx", tmp_path / kind, out, *settings)
        logs.append(json.loads((out / "metrics.jsonl").read_text())["loss"])
    assert logs[0] == pytest.approx(logs[1], rel=1e-4)
