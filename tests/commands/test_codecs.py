"""Codecs, judged by CompressAI, pytorch-msssim, ONNX Runtime and Pillow."""

import json
import re
import struct

import numpy as np
import onnx
import pytest
from PIL import Image

from support import (
    ROOT,
    bitflock,
    error_of,
    evaluate,
    load_images,
    outputs_in_onnxruntime,
    predict_arrays,
    run_stage,
    summary_of,
)

FIXTURE = ROOT / "tests/fixtures/format-1/codec"
KINDS = {
    "bmshj2018-factorized": "FactorizedPrior",
    "bmshj2018-hyperprior": "ScaleHyperprior",
    "mbt2018-mean": "MeanScaleHyperprior",
    "mbt2018": "JointAutoregressiveHierarchicalPriors",
}
SMALL = ["codec.widths=[8,12]", "data.size=64", "train.batch=4", "train.lr=0.005"]


def picture(height, width, seed=0):
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (height // 12 + 1, width // 12 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Some are smaller than a crop."""
    root = tmp_path_factory.mktemp("photos")
    for split, sizes in {"train": [(40, 90), (100, 80)] * 10, "val": [(192, 256)] * 2}.items():
        (root / split).mkdir()
        for index, size in enumerate(sizes):
            picture(*size, seed=index + len(split) * 100).save(root / split / f"{index}.png")
    return root


@pytest.fixture(scope="module", params=KINDS)
def codec(request, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("codec")
    run_stage("train", f"zoo:{request.param}", photos, out, *SMALL, "train.steps=200")
    return out / "model.onnx"


def their_model(kind):
    """Its latents are spread widely, and its bottleneck is bent and off centre."""
    torch, compressai = pytest.importorskip("torch"), pytest.importorskip("compressai")
    torch.manual_seed(0)
    model = getattr(compressai.models, KINDS[kind])(10, 18).eval()
    with torch.no_grad():
        for name, values in model.named_parameters():
            values *= {"g_a.6.weight": 60, "h_a.4.weight": 20, "h_s.4.weight": 20}.get(name, 1)
            if "entropy_bottleneck" in name or name.endswith("gamma"):
                values += 0.2 * torch.randn_like(values)
    return torch, model


def round_trip(model, image, folder, *arguments):
    image.save(folder / "in.png")
    bitflock("encode", model, folder / "in.png", "--out", folder / "in.bfc", "--force", *arguments)
    bitflock("decode", model, folder / "in.bfc", "--out", folder / "out.png", "--force", *arguments)
    return np.asarray(Image.open(folder / "out.png"), float)


def decibels(decoded, image):
    return 10 * np.log10(255**2 / np.mean((decoded - np.asarray(image.convert("RGB"))) ** 2))


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_gives_compressais_results(kind, photos, tmp_path):
    torch, model = their_model(kind)
    old_names = {"matrices.": "_matrix", "biases.": "_bias", "factors.": "_factor"}
    state = {
        "module." + re.sub("|".join(old_names), lambda old: old_names[old[0]], name): values
        for name, values in model.state_dict().items()
    }
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "checkpoint.pth.tar")
    weights = f"zoo.weights={tmp_path / 'checkpoint.pth.tar'}"
    run_stage("train", f"zoo:{kind}", photos, tmp_path / "run", weights, "train.steps=0")
    onnx.checker.check_model(tmp_path / "run/model.onnx", full_check=True)

    images = load_images(sorted(photos.glob("val/*")))[..., :64, :128].copy()
    with torch.no_grad():
        theirs = model(torch.from_numpy(images))
    expected = [values.numpy() for values in (theirs["x_hat"], *theirs["likelihoods"].values())]
    for outputs in (
        predict_arrays(tmp_path / "checkpoint.pth.tar", {"image": images}, tmp_path),
        outputs_in_onnxruntime(tmp_path / "run/model.onnx", {"image": images}),
    ):
        for ours, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(ours, wanted, atol=1e-4)
        bits = [sum(-np.log2(part).sum() for part in each[1:]) for each in (outputs, expected)]
        assert bits[0] == pytest.approx(bits[1], rel=1e-4)

    # An imported codec's streams are those of its checkpoint too.
    decoded = round_trip(tmp_path / "checkpoint.pth.tar", picture(70, 50), tmp_path)
    bitflock(
        "decode", tmp_path / "run/model.onnx", tmp_path / "in.bfc", "--out", tmp_path / "b.png"
    )
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "b.png")), decoded)


@pytest.mark.parametrize("metric", ["mse", "ms-ssim"])
def test_the_training_loss_is_compressais(photos, tmp_path, metric):
    """Over so many latents, their noise and ours give nearly the same."""
    torch, model = their_model("mbt2018")
    losses = pytest.importorskip("compressai.losses")
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    settings = ["data.size=[192,256]", "data.augment=[]", "train.steps=1", "eval.split=train"]
    settings += [f"codec.metric={metric}", "codec.lambda=0.01", "train.precision=float32"]
    run_stage("train", tmp_path / "weights.pth", photos / "val", tmp_path / "run", *settings)
    images = torch.from_numpy(load_images(sorted(photos.glob("val/*"))))
    theirs = losses.RateDistortionLoss(0.01, metric)(model.train()(images), images)["loss"].item()
    ours = json.loads((tmp_path / "run/metrics.jsonl").read_text())["loss"]
    assert ours == pytest.approx(theirs, rel=0.02)


def test_the_figures_are_those_of_real_files(codec, photos, tmp_path):
    torch, msssim = pytest.importorskip("torch"), pytest.importorskip("pytorch_msssim")
    figures = []
    for file in sorted(photos.glob("val/*")):
        image = Image.open(file)
        decoded = round_trip(codec, image, tmp_path)
        pair = (
            torch.tensor(np.array(x, np.float32)).permute(2, 0, 1)[None] for x in (decoded, image)
        )
        bpp = 8 * (tmp_path / "in.bfc").stat().st_size / (192 * 256)
        figures.append([bpp, decibels(decoded, image), msssim.ms_ssim(*pair).item()])
    reported = summary_of(codec.parent)["metrics"]
    ours = [reported[name] for name in ("bpp", "psnr", "ms_ssim")]
    assert ours == pytest.approx(np.mean(figures, 0), abs=1e-4)
    assert reported["psnr"] > 15
    # A file has a header of 20 bytes, and up to 8 that its coder's state takes.
    payload = reported["bpp"] - 8 * 26 / (192 * 256)
    assert payload == pytest.approx(reported["estimated_bpp"], rel=0.01)
    timed = evaluate(codec, photos)
    assert min(timed.pop("encode_seconds"), timed.pop("decode_seconds")) > 0
    assert timed == reported


@pytest.mark.parametrize("size", [(1, 1), (63, 65), (400, 500)])
def test_any_size_comes_back(codec, size, tmp_path):
    image = picture(*size).convert("L" if size == (63, 65) else "RGB")
    decoded = round_trip(codec, image, tmp_path)
    assert decoded.shape == (*size, 3)
    assert decibels(decoded, image) > 12


def test_tiles_leave_no_seams(tmp_path):
    image = picture(832, 896)
    decoded = round_trip(FIXTURE / "model.onnx", image, tmp_path, "--threads=3")
    bitflock("decode", FIXTURE / "model.onnx", tmp_path / "in.bfc", "--out", tmp_path / "y.npy")
    latents = np.load(tmp_path / "y.npy")
    cuts = {"analysis": ["image", "y"], "synthesis": ["y_hat", "reconstruction"]}
    for name, (first, last) in cuts.items():
        onnx.utils.extract_model(FIXTURE / "model.onnx", tmp_path / name, [first], [last], False)
    (whole,) = outputs_in_onnxruntime(tmp_path / "synthesis", {"y_hat": latents})
    assert abs(whole[0].transpose(1, 2, 0).clip(0, 1) * 255 - decoded).max() < 0.51
    pixels = load_images([tmp_path / "in.png"])
    (exact,) = outputs_in_onnxruntime(tmp_path / "analysis", {"image": pixels})
    assert abs(exact - latents).max() < 0.501


@pytest.mark.parametrize(("limit", "threads"), [("avx512", 1), ("avx2", 8), ("default", 2)])
def test_a_stored_stream_decodes_alike_everywhere(limit, threads, monkeypatch, tmp_path):
    if limit != "avx512":
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", limit)
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2" if limit == "avx2" else "SSE41")
    assert_decodes_as_stored(tmp_path, f"--threads={threads}")


def test_a_stored_stream_decodes_alike_on_a_gpu(gpu, tmp_path):
    assert_decodes_as_stored(tmp_path, "--device=cuda")


def assert_decodes_as_stored(folder, flag):
    for name in ("latents.npy", "decoded.png"):
        files = [FIXTURE / "model.onnx", FIXTURE / "stream.bfc"]
        bitflock("decode", *files, "--out", folder / name, flag)
    np.testing.assert_array_equal(*(np.load(place / "latents.npy") for place in (folder, FIXTURE)))
    now, then = (np.asarray(Image.open(place / "decoded.png"), int) for place in (folder, FIXTURE))
    assert abs(now - then).max() <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:11], "cut short"),
        (lambda data: data[:-4], "cut short or altered"),
        (lambda data: data + b"\0", "cut short or altered"),
        (lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:], "cut short or altered"),
        (lambda data: data[:4] + struct.pack("<H", 7) + data[6:], "cut short or altered"),
        (lambda data: data[:4] + b"\xff" * 4 + data[8:], "65535 x 65535 pixels"),
        (lambda data: data[:3] + b"\2" + data[4:], "format 2; upgrade"),
        (lambda data: b"\x89PNG" + data, "not a file from 'bitflock encode'"),
    ],
)
def test_a_damaged_stream_is_a_clear_error(change, message, tmp_path):
    (tmp_path / "bad.bfc").write_bytes(change((FIXTURE / "stream.bfc").read_bytes()))
    files = [FIXTURE / "model.onnx", tmp_path / "bad.bfc"]
    assert message in error_of("decode", *files, "--out", tmp_path / "out.png")
    assert not (tmp_path / "out.png").exists()


def test_the_wrong_model_is_a_clear_error(photos, model, tmp_path):
    run_stage("train", FIXTURE / "model.onnx", photos, tmp_path, "train.steps=1", "data.size=64")
    rest = [FIXTURE / "stream.bfc", "--out", tmp_path / "out.png"]
    assert "encoded by another model" in error_of("decode", tmp_path / "model.onnx", *rest)
    assert "no image codec" in error_of("decode", model, *rest)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "zoo:mbt2018", "data.size=100"], "multiples of 64"),
        (["train", "zoo:mbt2018", *SMALL, "codec.metric=ms-ssim"], "at least 161"),
        (["train", "zoo:mbt2018", "codec.widths=8"], "must be [N,M]"),
        (["train", "zoo:mbt2018", *SMALL, "train.steps=0"], "at least one step"),
        (["train", "zoo:mbt2018", *SMALL, "data.mean=0.5"], "a codec takes data.mean=0"),
        (["train", "zoo:mbt2018", *SMALL, "train.freeze=head"], "matches none"),
        (["qat", FIXTURE / "model.onnx"], "does not take a codec"),
    ],
)
def test_what_cannot_work_is_refused(words, message, photos, tmp_path):
    assert message in error_of(*words, "--data", photos, "--out", tmp_path / "run")


def test_a_plateau_cuts_the_rate_and_then_ends_training(photos, tmp_path):
    """A rate this small changes no weight, so no rating is a new best."""
    settings = ["train.schedule=plateau", "train.patience=2", "train.stop_patience=5"]
    settings += ["train.judge_steps=1", "train.warmup=0", "train.lr=1e-30", "train.steps=50"]
    run_stage("train", FIXTURE / "model.onnx", photos, tmp_path, "data.size=64", *settings)
    rates = [json.loads(line)["lr"] for line in (tmp_path / "metrics.jsonl").open()]
    assert np.log10(rates) == pytest.approx([-30, -30, -30, -31, -31, -32])


def test_predict_and_report_show_the_files_and_their_curves(photos, tmp_path):
    interpolate = pytest.importorskip("scipy.interpolate")
    model, image = FIXTURE / "model.onnx", photos / "val/0.png"
    bitflock("predict", model, image, "--out", tmp_path)
    np.testing.assert_array_equal(
        np.asarray(Image.open(tmp_path / "pictures/0.png")),
        round_trip(model, Image.open(image), tmp_path),
    )
    assert Image.open(tmp_path / "pictures/0.bits.png").size == (256, 192)

    results = {"bpp": [0.01, 0.1, 0.3, 2], "psnr-rgb": [5, 14, 30, 45]}
    (tmp_path / "curve.json").write_text(json.dumps({"name": "<b>old", "results": results}))
    arguments = ["--data", photos, "--out", tmp_path / "report.html"]
    table = bitflock("report", model, tmp_path / "curve.json", *arguments).stdout
    ours = evaluate(model, photos)
    theirs = interpolate.PchipInterpolator(results["psnr-rgb"], np.log(results["bpp"]))(
        ours["psnr"]
    )
    stated = re.search(r"mbt2018 for mse +<b>old \(published\) +(\S+)%", table)[1]
    assert float(stated) == pytest.approx(100 * (ours["bpp"] / np.exp(theirs) - 1), abs=0.01)
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page
    assert (page.count("<polyline"), page.count("<img")) == (8, 2)
