"""Training, scoring and running models that predict for each pixel."""

import json

import numpy as np
import pytest
from PIL import Image

from maps import HEIGHT, WIDTH, as_input, ious, save, save_segmenter, scenes, write_dataset
from support import (
    PLAIN,
    ROOT,
    Net,
    bitflock,
    error_of,
    evaluate,
    inspect,
    outputs_in_onnxruntime,
    port,
    run_in_onnxruntime,
    run_stage,
    summary_of,
)

torch = pytest.importorskip("torch")
functional = torch.nn.functional
SCORED = scenes(9, 2)
ON_ITSELF = "eval.split=train"
STILL = ["data.augment=[]", "train.lr=0", ON_ITSELF]


def stacked(part, named=SCORED):
    return np.stack([parts[part] for parts in named.values()])


def losses_in(out):
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("classes", "nhwc", "stride", "end"),
    [
        (4, False, 2, None),
        (4, True, 1, "Softmax"),
        (1, True, 1, "Sigmoid"),
        (1, False, 1, None),
        (4, False, 1, "ArgMax"),
    ],
)
def test_a_users_segmenter_learns_and_scores_as_in_onnxruntime(
    classes, nhwc, stride, end, tmp_path
):
    named = scenes(20, 3)
    masks = stacked("masks", named)
    if classes == 1:
        masks = (masks % 255 > 0).astype(np.uint8)
        for parts, mask in zip(named.values(), masks, strict=True):
            parts["masks"] = 255 * mask
    data = write_dataset(tmp_path / "data", ["masks"], train=named)
    fresh = save_segmenter(tmp_path / "fresh.onnx", classes, nhwc, stride, end)
    summary = run_stage(
        "train", fresh, data, tmp_path / "run", *PLAIN, "train.steps=60", "train.lr=0.03", ON_ITSELF
    )
    assert summary["baseline"]["miou"] < 50 < 80 < summary["metrics"]["miou"]

    images = as_input(named).transpose(0, 2, 3, 1).copy() if nhwc else as_input(named)
    output = torch.from_numpy(run_in_onnxruntime(tmp_path / "run/model.onnx", images))
    output = output.permute(0, 3, 1, 2) if nhwc else output
    if end != "ArgMax":
        output = functional.interpolate(output, (HEIGHT, WIDTH), mode="bilinear")
        output = output.argmax(1) if classes > 1 else output > (0.5 if end else 0)
    expected = ious(output.reshape(masks.shape), masks, max(classes, 2))
    assert summary["metrics"]["miou"] == pytest.approx(expected.mean(), abs=0.02)
    by_class = [figures["iou"] for figures in summary["metrics"]["classes"].values()]
    assert by_class == pytest.approx(expected, abs=0.05)


def save_two_heads(path):
    net = Net(("N", 3, HEIGHT, WIDTH))
    x = net.node("Relu", net.conv("x", 3, 8, "stem"))
    labels, depth = net.conv(x, 8, 4, "seg", 1), net.conv(x, 8, 1, "depth", 1)
    return net.save(path, labels, outputs=[port(depth, ("N", 1, HEIGHT, WIDTH))])


@pytest.mark.parametrize("slice_size", [2, 5])
def test_the_loss_is_a_mean_over_the_batchs_known_pixels(slice_size, tmp_path):
    named = scenes(7, 4)
    masks, depth = stacked("masks", named), stacked("depth", named) / 256
    masks[:5], depth[6] = 255, 0
    for parts, mask in zip(named.values(), masks, strict=True):
        parts["masks"] = mask
    del named["4006"]["depth"]
    data = write_dataset(tmp_path / "data", ["masks", "depth"], train=named)
    model = save_two_heads(tmp_path / "model.onnx")
    words = [*PLAIN, *STILL, "train.steps=2", f"train.slice={slice_size}", "dense.weights=[1,3]"]
    words.append("dense.class_weights=[0.5,1,2,4]")
    metrics = run_stage("train", model, data, tmp_path / "fixed", *words)["metrics"]
    run_stage("train", model, data, tmp_path / "adapted", *words, "dense.weighting=adapted")

    scores, found = outputs_in_onnxruntime(model, {"x": as_input(named)})
    entropy = functional.cross_entropy(
        torch.from_numpy(scores),
        torch.from_numpy(masks).long(),
        torch.tensor([0.5, 1, 2, 4]),
        ignore_index=255,
        reduction="sum",
    ).item() / np.sum(masks != 255)
    found, depth = found[:, 0][depth > 0], depth[depth > 0]
    error = np.mean(np.abs(found - depth) / depth)
    assert losses_in(tmp_path / "fixed") == pytest.approx([entropy + 3 * error] * 2, rel=1e-4)
    assert losses_in(tmp_path / "adapted")[1] == pytest.approx(
        4 * np.sqrt(entropy * error), rel=1e-4
    )
    assert metrics["depth_error"] == pytest.approx(
        100 * np.mean(np.abs(found.clip(0) - depth) / depth), rel=1e-4
    )


def test_balanced_classes_count_alike(segmenter, tmp_path):
    data = write_dataset(tmp_path / "data", ["masks"], train=SCORED)
    run_stage(
        "train",
        segmenter,
        data,
        tmp_path / "run",
        *STILL,
        "train.steps=1",
        "train.batch=9",
        "dense.class_balance=1",
    )
    masks = torch.from_numpy(stacked("masks")).long()
    scores = torch.from_numpy(run_in_onnxruntime(segmenter, as_input(SCORED)))
    entropy = functional.cross_entropy(scores, masks, ignore_index=255, reduction="none")
    expected = np.mean([entropy[masks == label].mean() for label in range(4)])
    assert losses_in(tmp_path / "run") == pytest.approx([expected], rel=1e-3)


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_masks_move_with_their_images(resize, tmp_path):
    """A model that reads the class from the colour is then right but for the blended edges."""
    random = np.random.default_rng(0)
    blocks = [np.kron(random.integers(0, 3, (3, 3)), np.ones((40, 40), int)) for _ in range(8)]
    named = {
        str(i): {"images": np.uint8(255 * np.eye(3)[mask]), "masks": np.uint8(mask)}
        for i, mask in enumerate(blocks)
    }
    data = write_dataset(tmp_path / "data", ["masks"], train=named)
    net = Net(("N", 3, HEIGHT, WIDTH))
    model = net.save(
        tmp_path / "model.onnx",
        net.node("Conv", "x", net.constant(20 * np.eye(3)[..., None, None])),
    )
    moves = ["data.augment=[affine,flip,vflip,turn]", "data.rotation=30", f"data.resize={resize}"]
    summary = run_stage(
        "train",
        model,
        data,
        tmp_path / "run",
        *PLAIN,
        *moves,
        "train.lr=0",
        "train.steps=8",
        ON_ITSELF,
    )
    assert max(losses_in(tmp_path / "run")) < 0.03
    assert summary["metrics"]["miou"] > 95


def test_three_heads_learn_together_and_quantize(tmp_path):
    parts = ("previous", "masks", "depth", "motion")
    data = write_dataset(tmp_path / "data", parts, train=scenes(200, 1), val=SCORED)
    words = ["train.steps=200", "train.slice=8", "dense.weighting=adapted", "data.augment=[flip]"]
    exact = run_stage("train", "zoo:deeplabv3lite", data, tmp_path / "float", *words)["metrics"]
    words = ["quant.target=tidl", "quant.images=32", "train.steps=5", "quant.rounding=nearest"]
    rounded = run_stage("qat", tmp_path / "float/model.onnx", data, tmp_path / "int8", *words)[
        "metrics"
    ]
    assert inspect(tmp_path / "int8/model.onnx")["violations"] == []

    masks, motion, depth = stacked("masks"), stacked("motion") // 255, stacked("depth") / 256
    known = depth[depth > 0]
    guessed_error = min(100 * np.mean(np.abs(guess - known) / known) for guess in np.unique(known))
    for metrics in (exact, rounded):
        assert metrics["miou"] > ious(0 * masks, masks, 4).mean() + 50
        assert metrics["motion_miou"] > ious(0 * motion, motion, 2).mean() + 25
        assert metrics["depth_error"] < guessed_error / 2

    frames = np.concatenate([as_input(SCORED), as_input(SCORED, "previous")], 1)
    mean, std = np.float32([[0.485, 0.456, 0.406] * 2, [0.229, 0.224, 0.225] * 2])[..., None, None]
    outputs = outputs_in_onnxruntime(tmp_path / "int8/model.onnx", {"input": (frames - mean) / std})
    assert [output.shape[1:] for output in outputs] == [(n, HEIGHT, WIDTH) for n in (4, 1, 2)]
    theirs = [
        ious(outputs[0].argmax(1), masks, 4).mean(),
        100 * np.mean(np.abs(outputs[1][:, 0][depth > 0] - known) / known),
        ious(outputs[2].argmax(1), motion, 2).mean(),
    ]
    assert [rounded[name] for name in ("miou", "depth_error", "motion_miou")] == pytest.approx(
        theirs, abs=0.5
    )

    pair = [data / f"val/{part}/2000.png" for part in ("previous", "images")]
    bitflock("predict", tmp_path / "int8/model.onnx", *pair, "--out", tmp_path / "out")
    written = {
        head: np.asarray(Image.open(tmp_path / f"out/{head}/images__2000.png"))
        for head in ("depth", "motion")
    }
    assert np.abs(written["depth"] / 256 - outputs[1][0, 0]).mean() < 0.3
    assert np.mean(written["motion"] == outputs[2][0].argmax(0)) > 0.98


def test_an_upscaler_learns_from_pairs(tmp_path):
    sharp = [np.asarray(Image.fromarray(parts["images"]).convert("L")) for parts in SCORED.values()]
    small = [np.asarray(Image.fromarray(image).reduce(2)) for image in sharp]
    for index, pair in enumerate(zip(sharp, small, strict=True)):
        save(tmp_path / f"data/DIV2K_train_HR/{index:04}.png", pair[0])
        save(tmp_path / f"data/DIV2K_train_LR_bicubic/X2/{index:04}x2.png", pair[1])
    net = Net(("N", 1, HEIGHT // 2, WIDTH // 2))
    fresh = net.save(
        tmp_path / "fresh.onnx", net.node("DepthToSpace", net.conv("x", 1, 4, "up"), blocksize=2)
    )
    words = [*PLAIN, "train.steps=300", "train.lr=0.05", "eval.split=train"]
    summary = run_stage("train", fresh, tmp_path / "data", tmp_path / "run", *words)
    output = run_in_onnxruntime(tmp_path / "run/model.onnx", np.float32(small)[:, None] / 255)[
        :, 0
    ].clip(0, 1)
    expected = np.mean(-10 * np.log10(np.mean((output - np.array(sharp) / 255) ** 2, (1, 2))))
    assert (
        summary["baseline"]["psnr"]
        < 15
        < 23
        < summary["metrics"]["psnr"]
        == pytest.approx(expected, abs=1e-3)
    )
    bitflock(
        "predict",
        tmp_path / "run/model.onnx",
        tmp_path / "data/DIV2K_train_LR_bicubic",
        "--out",
        tmp_path,
    )
    assert (
        np.abs(np.asarray(Image.open(tmp_path / "image/0000x2.png")) - 255 * output[0]).max() < 0.51
    )


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_predict_writes_masks_at_the_inputs_size(resize, segmenter, tmp_path):
    image, mask = (SCORED["2000"][part].repeat(3, 0).repeat(4, 1) for part in ("images", "masks"))
    file = save(tmp_path / "in/a b.png", image)
    bitflock("predict", segmenter, file, "--out", tmp_path, f"data.resize={resize}", "--workers=2")
    (entry,) = json.loads((tmp_path / "predictions.json").read_text())["predictions"]
    found, overlay = (np.asarray(Image.open(tmp_path / path)) for path in entry["files"].values())
    assert ious(found, mask, 4).mean() > 85
    assert overlay.shape == image.shape
    assert np.abs(overlay.astype(int) - image).mean() > 20
    assert "would replace the input" in error_of(
        "predict", segmenter, tmp_path / "segmentation", "--out", tmp_path
    )


def test_qat_needs_no_masks_and_never_takes_them_for_images(segmenter, map_data, tmp_path):
    plain = run_stage("qat", segmenter, map_data / "val/images", tmp_path / "run", "train.steps=5")
    assert set(plain["metrics"]) == {"sqnr", "images"}
    assert (
        evaluate(tmp_path / "run/model.onnx", map_data)["miou"]
        > evaluate(segmenter, map_data)["miou"] - 1
    )
    assert evaluate(segmenter, map_data, "task=distill") == {"images": 9}


def test_the_camvid_recipe_runs(segmenter, tmp_path):
    data = write_dataset(
        tmp_path / "data", ["masks"], train=scenes(9, 6), val=SCORED, test=scenes(3, 5)
    )
    words = ["--model", segmenter, "--data", data, "--out", tmp_path / "run", "data.ignore=255"]
    bitflock("run", ROOT / "recipes/camvid.yaml", *words, "train.steps=2")
    assert summary_of(tmp_path / "run")["metrics"]["miou"] > 80


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("dense.heads=[depth]", "has 4 channels, which does not fit"),
        ("dense.heads=[segmentation,depth]", "lists 2 head(s), but the model has 1"),
        ("dense.heads=[../a=depth]", "NAME of letters and digits"),
        ("dense.weights=[1,2]", "has 2 number(s), but the model has 1 head"),
        ("dense.class_weights=[1,2]", "the model has 4 classes"),
        ("data.resize=crop", "use stretch or letterbox"),
        ("data.augment=mosaic", "task dense does not take"),
    ],
)
def test_settings_that_do_not_fit_are_refused(setting, cause, segmenter, map_data, tmp_path):
    assert cause in error_of("train", segmenter, "--data", map_data, "--out", tmp_path, setting)


def test_targets_are_asked_for_where_they_are_needed(segmenter, model, data, tmp_path):
    for source in (segmenter, "zoo:deeplabv3lite"):
        assert "masks or other targets" in error_of(
            "train", source, "--data", data, "--out", tmp_path
        )
    assert "values for each pixel" in error_of("eval", model, "--data", data, "task=dense")
