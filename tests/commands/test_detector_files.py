"""Darknet's files and other tools' exports, against PyTorch and Ultralytics."""

import json
import shlex
import warnings

import numpy as np
import onnx
import pytest

from boxes import (
    NAMES,
    detections,
    scenes,
    small_cfg,
    write,
    write_dataset,
    write_images,
    write_voc,
)
from support import (
    PLAIN,
    Net,
    bitflock,
    decibels,
    error_of,
    evaluate,
    inspect,
    load_images,
    operators_in,
    outputs_in_onnxruntime,
    port,
    predict_arrays,
    run_stage,
)

torch = pytest.importorskip("torch")
vision = pytest.importorskip("torchvision.ops")
darknet = pytest.importorskip("darknet")

SIZE = 64


def with_statistics(module, images):
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        module.train()(torch.from_numpy(images))
    return module.eval()


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Of the models' size, and the same as an array."""
    named = {name: (pixels[:SIZE, :SIZE], []) for name, (pixels, _) in scenes(8, 3).items()}
    folder = write_images(tmp_path_factory.mktemp("pictures"), named)
    return folder, load_images(sorted(folder.iterdir()))


def save_darknet(folder, cfg, images):
    torch.manual_seed(0)
    module = with_statistics(darknet.Darknet(cfg), images)
    module.save_weights(folder / "net.weights")
    return write(folder / "net.cfg", cfg), module


def assert_finds(model, folder, out, boxes, scores, *settings):
    """Of all candidates, as centres and sizes and with a score for each class."""
    bitflock(
        "predict",
        model,
        folder,
        "--out",
        out,
        "detect.confidence=0",
        "detect.max_boxes=20",
        *settings,
    )
    ours = json.loads((out / "predictions.json").read_text())["predictions"]
    for entry, own_boxes, own_scores in zip(ours, boxes, scores, strict=True):
        corners = vision.box_convert(own_boxes, "cxcywh", "xyxy")
        best, labels = own_scores.max(1)
        kept = vision.batched_nms(corners, best, labels, 0.45)[:20]
        expected = torch.column_stack([corners.clamp(0, SIZE), 100 * best, labels])[kept].numpy()
        expected = expected[(expected[:, 2:4] > expected[:, :2]).all(1)]
        found = np.array(
            [[*one["box"], 100 * one["score"], one["class"]] for one in entry["objects"]]
        )
        assert len(found) == len(expected) > 0
        assert np.abs(found[:, None] - expected).max(2).min(0).max() < 0.05


def decoded(grid, anchors, scale, squared):
    rows = grid.unflatten(1, (3, -1)).permute(0, 1, 3, 4, 2)
    cells = torch.stack(torch.meshgrid(*[torch.arange(grid.shape[-1])] * 2, indexing="xy"), -1)
    centres = (rows[..., :2].sigmoid() * scale - (scale - 1) / 2 + cells) * SIZE / grid.shape[-1]
    sizes = (2 * rows[..., 2:4].sigmoid()) ** 2 if squared else rows[..., 2:4].exp()
    return torch.cat(
        [centres, sizes * anchors[:, None, None], rows[..., 4:].sigmoid()], -1
    ).flatten(1, 3)


SPLIT_ROUTE = "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n[maxpool]\nsize=5\nstride=1\n"
CFGS = {
    "tiny": (darknet.yolov3_tiny(4, SIZE), 1, False),
    "small": (small_cfg(extra="scale_x_y=1.2").replace("leaky", "mish", 2), 1.2, False),
    "new": (
        small_cfg(extra="scale_x_y=2\nnew_coords=1").replace("-1,5\n", "-1,5\n" + SPLIT_ROUTE),
        2,
        True,
    ),
}


@pytest.mark.parametrize("name", CFGS)
def test_a_darknet_model_finds_what_pytorch_finds(name, pictures, tmp_path):
    text, scale, squared = CFGS[name]
    cfg, module = save_darknet(tmp_path, text, pictures[1])
    with torch.no_grad():
        grids = module(torch.from_numpy(pictures[1]))
    for ours, theirs in zip(
        predict_arrays(cfg, {"images": pictures[1]}, tmp_path), grids, strict=True
    ):
        assert decibels(ours, theirs.numpy()) > 80
    anchors = map(module.anchors, module.heads)
    rows = torch.cat(
        [decoded(*pair, scale, squared) for pair in zip(grids, anchors, strict=True)], 1
    )
    assert_finds(
        cfg.with_suffix(".weights"),
        pictures[0],
        tmp_path / "out",
        rows[..., :4],
        rows[..., 4:5] * rows[..., 5:],
    )


def test_a_backbone_trains_and_is_refused_otherwise(pictures, box_data, tmp_path):
    cfg, module = save_darknet(tmp_path, small_cfg(), pictures[1])
    (tmp_path / "net.weights").unlink()
    assert "has no weights" in error_of("eval", cfg, "--data", box_data)
    module.save_weights(tmp_path / "base.conv.2", 2)
    assert "only its first 2 convolutions" in error_of(
        "predict", cfg, pictures[0], "--out", tmp_path / "out"
    )
    frozen = ["train.steps=2", "train.freeze=layer0", "data.size=[32,96]"]
    run_stage("train", cfg, box_data, tmp_path / "run", *frozen)
    model = onnx.load(tmp_path / "run/model.onnx").graph
    (first,) = [w for w in model.initializer if w.name == "layer0.conv.weight"]
    assert (onnx.numpy_helper.to_array(first) == module.layers[0][0].weight.detach().numpy()).all()
    assert [axis.dim_value for axis in model.output[0].type.tensor_type.shape.dim] == [0, 24, 2, 6]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("filters=8", "filters=eight", "line 7: in [convolutional], filters has 'eight'"),
        ("[maxpool]", "[reorg]", "in [reorg], this kind of layer is not supported"),
        ("classes=3", "classes=4", "need filters=27 in the layer before, not 24"),
        ("layers=-1,5", "layers=-1,50", "there is no layer 50"),
        ("filters=32", "filters=31", "bytes more than"),
        ("filters=32", "filters=33", "ends within the layer at line"),
        ("width=64", "width=72", "multiples of 16"),
        ("[net]", "net", "line 1"),
    ],
)
def test_a_faulty_cfg_is_explained(old, new, cause, pictures, box_data, tmp_path):
    cfg, _ = save_darknet(tmp_path, small_cfg(), pictures[1])
    write(cfg, small_cfg().replace(old, new, 1))
    assert cause in error_of("eval", cfg, "--data", box_data)


@pytest.mark.parametrize(
    ("name", "published"), [("yolov3", 61_949_149), ("yolov3-tiny", 8_852_366)]
)
def test_the_built_in_models_have_the_published_size(name, published, box_data, tmp_path):
    """Ultralytics' counts are for 80 classes, without running statistics."""
    settings = ["train.steps=1", "train.batch=2", "data.size=32", "eval.images=2"]
    run_stage("train", f"zoo:{name}", box_data, tmp_path, *settings)
    sizes = {w.name: np.prod(w.dims) for w in onnx.load(tmp_path / "model.onnx").graph.initializer}
    counts = [
        n * 85 // 8 if k.startswith("head") else n
        for k, n in sizes.items()
        if "weight" in k or "bias" in k
    ]
    assert sum(counts) == published


ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]
WORDS = {
    "rows": ["data.normalize=unit"],
    "cells": ["data.normalize=unit", "detect.head=yolov5", f"detect.anchors={ANCHORS}"],
    "yolox": [],  # its graph shows that it takes 0 to 255
}


def save_rows(path, layout, pictures):
    """A YOLOv5, YOLOv7 or YOLOX head on four small layers. Returns its candidates."""
    net = Net((1, 3, SIZE, SIZE), metadata={})
    x, outputs, yolox = "x", [], layout.startswith("yolox")
    if yolox:
        x = net.node("Mul", x, net.constant(1 / 255))
    anchors = torch.tensor(ANCHORS)
    for level, stride in enumerate((8, 16, 32)):
        if not level:
            x = net.node("Relu", net.conv(x, 3, 12, "stem", 5, stride=4))
        x = net.node("Relu", net.conv(x, 12, 12, f"body{level}", 5, stride=2))
        side = SIZE // stride
        cells = np.stack(np.meshgrid(range(side), range(side)), -1)
        if yolox:
            parts = [
                net.conv(x, 12, n, f"{name}{level}", 1)
                for name, n in (("reg", 4), ("obj", 1), ("cls", 2))
            ]
            grid = net.node(
                "Concat", parts[0], *(net.node("Sigmoid", part) for part in parts[1:]), axis=1
            )
            outputs.append(
                net.node(
                    "Transpose", net.node("Reshape", grid, net.integers(1, 7, -1)), perm=[0, 2, 1]
                )
            )
            continue
        grid = net.node(
            "Reshape", net.conv(x, 12, 21, f"head{level}", 1), net.integers(1, 3, 7, side, side)
        )
        grid = net.node("Transpose", grid, perm=[0, 1, 3, 4, 2])
        if layout == "rows":
            shares = net.node("Sigmoid", grid)
            xy, wh, rest = (
                net.node("Slice", shares, *map(net.integers, (a, b, 4)))
                for a, b in ((0, 2), (2, 4), (4, 7))
            )
            xy = net.node(
                "Add",
                net.node("Mul", xy, net.constant(2 * stride)),
                net.constant((cells - 0.5) * stride),
            )
            wh = net.node(
                "Mul",
                net.node("Pow", wh, net.constant(2)),
                net.constant(anchors.view(3, 3, 1, 1, 2)[level]),
            )
            grid = net.node(
                "Reshape", net.node("Concat", xy, wh, rest, axis=4), net.integers(1, -1, 7)
            )
        outputs.append(grid)
    if layout != "cells":
        outputs = [net.node("Concat", *outputs, axis=1)]
    net.save(path, outputs[0], outputs=[port(name, None) for name in outputs[1:]])

    images = pictures[:, ::-1] * 255 if yolox else pictures
    results = [outputs_in_onnxruntime(path, {"x": image[None].copy()}) for image in images]
    grids = [torch.from_numpy(np.concatenate(parts)) for parts in zip(*results, strict=True)]
    if layout == "cells":
        plain = [grid.permute(0, 1, 4, 2, 3).flatten(1, 2) for grid in grids]
        return torch.cat(
            [decoded(*pair, 2, True) for pair in zip(plain, anchors.view(3, 3, 2), strict=True)], 1
        )
    if yolox:
        places = torch.tensor(
            [(x, y, s) for s in (8, 16, 32) for y in range(SIZE // s) for x in range(SIZE // s)]
        )
        grids[0][..., :2] = (grids[0][..., :2] + places[:, :2]) * places[:, 2:]
        grids[0][..., 2:4] = grids[0][..., 2:4].exp() * places[:, 2:]
    return grids[0]


@pytest.mark.parametrize("layout", ["rows", "cells", "yolox"])
def test_other_heads_are_recognised_and_learn_new_classes(layout, pictures, box_data, tmp_path):
    model = tmp_path / "model.onnx"
    rows = save_rows(model, layout, pictures[1])
    assert_finds(
        model,
        pictures[0],
        tmp_path / "out",
        rows[..., :4],
        rows[..., 4:5] * rows[..., 5:],
        *WORDS[layout],
    )
    summary = run_stage(
        "train",
        model,
        box_data,
        tmp_path / "run",
        "train.steps=150",
        "train.lr=0.01",
        "train.precision=float32",
        *WORDS[layout],
    )
    assert summary["metrics"]["ap50"] > 25
    onnx.checker.check_model(tmp_path / "run/model.onnx", full_check=True)
    assert (
        outputs_in_onnxruntime(tmp_path / "run/model.onnx", {"x": pictures[1][:1]})[0].shape[-1]
        == 8
    )


def test_the_anchors_of_raw_grids_are_asked_for(pictures, box_data, tmp_path):
    model = tmp_path / "model.onnx"
    rows = save_rows(model, "cells", pictures[1])
    for words in ([], ["detect.head=yolov5"]):
        message = error_of("eval", model, "--data", box_data, *PLAIN, *words)
        advice = shlex.split(message.split("the COCO model's are ")[1])
    scores = rows[..., 4:5] * rows[..., 5:]
    assert_finds(model, pictures[0], tmp_path / "out", rows[..., :4], scores, *PLAIN, *advice)
    assert inspect(model, "--data", box_data, *PLAIN, "task=distill")["data"]["task"] == "distill"


def save_columns(path, forms=(), metadata=None, classes=3):
    """A YOLOv8 head on three small layers, with its output in these `forms`."""
    net = Net((1, 3, SIZE, SIZE), metadata=metadata or {})
    x, levels = net.node("Relu", net.conv("x", 3, 12, "stem", 5, stride=4)), []
    for level, stride in enumerate((8, 16, 32)):
        x = net.node("Relu", net.conv(x, 12, 12, f"body{level}", 5, stride=2))
        cells = np.mgrid[: SIZE // stride, : SIZE // stride][::-1]
        shares = net.node("Sigmoid", net.conv(x, 12, 4, f"box{level}", 1))
        boxes = net.node(
            "Add",
            net.node("Mul", shares, net.constant(stride)),
            net.constant(stride * np.concatenate([cells, np.ones_like(cells) / 2])),
        )
        if "corners" in forms:
            turn = np.kron([[1, -0.5], [1, 0.5]], np.eye(2))
            boxes = net.node("Einsum", net.constant(turn), boxes, equation="ij,njyx->niyx")
        if "fractions" in forms:
            boxes = net.node("Div", boxes, net.constant(SIZE))
        parts = [boxes, net.node("Sigmoid", net.conv(x, 12, classes, f"class{level}", 1))]
        if "objectness" in forms:  # YOLOv6's, which is always 1
            parts.insert(1, net.constant(np.ones((1, 1, *cells.shape[1:]))))
        joined = net.node("Concat", *parts, axis=1)
        levels.append(net.node("Reshape", joined, net.integers(0, 0, -1)))
    x = net.node("Concat", *levels, axis=2)
    return net.save(path, net.node("Transpose", x, perm=[0, 2, 1]) if "rows" in forms else x)


@pytest.mark.parametrize(
    "forms", ["rows", "fractions", "corners", "rows fractions corners", "rows objectness"]
)
def test_each_form_of_a_decoded_head_finds_the_same(forms, pictures, tmp_path):
    usual = save_columns(tmp_path / "usual.onnx")
    outputs = [outputs_in_onnxruntime(usual, {"x": image[None]})[0] for image in pictures[1]]
    rows = torch.from_numpy(np.concatenate(outputs)).transpose(1, 2)
    model, words = save_columns(tmp_path / "model.onnx", forms.split()), PLAIN
    if "objectness" in forms:
        assert inspect(model, "--data", pictures[0], *words)["data"]["task"] == "detect"
    assert_finds(model, pictures[0], tmp_path / "out", rows[..., :4], rows[..., 4:], *words)


def test_a_detector_is_scored_as_its_family_is_unless_it_stores_another_way(box_data, tmp_path):
    metadata = {"author": "Ultralytics", "task": "detect", "names": str(dict(enumerate(NAMES)))}
    model = save_columns(tmp_path / "model.onnx", metadata=metadata)
    theirs = ["detect.classes_per_box=all", "detect.nms=0.7", "detect.max_boxes=300"]
    darknets = ["detect.classes_per_box=best", "detect.nms=0.45", "detect.max_boxes=100"]
    usual = evaluate(model, box_data)
    assert usual == evaluate(model, box_data, *theirs, *PLAIN, "data.resize=letterbox")
    assert usual != evaluate(model, box_data, *darknets)
    reported = run_stage("calibrate", model, box_data, tmp_path / "run", *darknets)["metrics"]
    assert evaluate(tmp_path / "run/model.onnx", box_data)["ap"] == reported["ap"]


def test_boxes_show_the_normalization_and_the_order_of_the_classes(detector, tmp_path):
    model = onnx.load(detector)
    kept = [(p.key, p.value) for p in model.metadata_props if p.key.startswith("bitflock.detect")]
    words = [f"{key.removeprefix('bitflock.')}={value}" for key, value in kept]
    del model.metadata_props[:]
    onnx.save(model, bare := tmp_path / "bare.onnx")
    # So small a model finds most objects under a wrong normalization too: that takes many to show.
    data = write_dataset(tmp_path / "data", val=scenes(200, 3))
    assert evaluate(bare, data, *words)["ap"] == evaluate(detector, data)["ap"]

    # VOC files give names alone, which are then numbered alphabetically.
    named = scenes(30, 5)
    write_images(tmp_path / "voc", named)
    write_voc(tmp_path / "voc", named)
    for file in (tmp_path / "voc").glob("*.xml"):
        file.write_text(file.read_text().replace("blue", "sky"))
    message = error_of("eval", bare, "--data", tmp_path / "voc", *words, *PLAIN)
    assert "far better: sky, green, red" in message


def test_a_head_that_cannot_be_decoded_is_distilled(box_data, tmp_path):
    net = Net((1, 3, SIZE, SIZE))
    model = net.save(tmp_path / "model.onnx", net.conv("x", 3, 8, "head", stride=16))
    assert inspect(model, "--data", box_data)["data"]["task"] == "distill"


@pytest.mark.parametrize(
    ("name", "dynamic"), [("yolov5n", False), ("yolov8n", True), ("yolo11n", False)]
)
def test_ultralytics_exports(name, dynamic, pictures, box_data, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ultralytics = pytest.importorskip("ultralytics")
    torch.manual_seed(0)
    theirs = ultralytics.YOLO(f"{name}.yaml")
    for branch in theirs.model.model[-1].cv3:
        branch[-1].bias.data.fill_(-2)
    for branch in theirs.model.model[-1].cv2:  # boxes of about two cells
        branch[-1].bias.data = -(torch.arange(64.0) % 16)
    with_statistics(theirs.model, np.concatenate([pictures[1], pictures[1][..., ::-1]]))
    with warnings.catch_warnings(action="ignore"):
        model = theirs.export(format="onnx", imgsz=SIZE, simplify=False, dynamic=dynamic)
    with torch.no_grad():
        rows = theirs.model(torch.from_numpy(pictures[1]))[0].transpose(1, 2)
    assert_finds(model, pictures[0], tmp_path / "out", rows[..., :4], rows[..., 4:])

    words = ["train.steps=60", "train.slice=8", "train.precision=float32"]
    exact = run_stage("train", model, box_data, tmp_path / "float", *words)
    assert exact["metrics"]["ap50"] > exact["baseline"]["ap50"] + 5
    assert "BatchNormalization" not in operators_in(tmp_path / "float/model.onnx")
    words = ["train.steps=3", "quant.target=tensorrt", "quant.rounding=nearest"]
    rounded = run_stage("qat", tmp_path / "float/model.onnx", box_data, tmp_path / "int8", *words)
    assert rounded["metrics"]["ap50"] > exact["metrics"]["ap50"] - 10
    feeds = {"images": pictures[1][:1]}
    (theirs,) = outputs_in_onnxruntime(tmp_path / "int8/model.onnx", feeds)
    assert theirs.shape == (1, 7, 84)
    assert decibels(predict_arrays(tmp_path / "int8/model.onnx", feeds, tmp_path)[0], theirs) > 20
    assert ultralytics.YOLO(tmp_path / "int8/model.onnx").names == {0: "blue", 1: "green", 2: "red"}


def test_restored_batch_normalization_changes_no_output(pictures, box_data, tmp_path):
    model = tmp_path / "model.onnx"
    save_rows(model, "cells", pictures[1])
    words = ["train.steps=1", "train.lr=0", "train.batch=43", "train.slice=43", "data.augment=[]"]
    words += [*WORDS["cells"], "train.precision=float32"]
    outputs = []
    for choice in ("keep", "restore"):
        run_stage("train", model, box_data, tmp_path / choice, *words, f"train.batch_norm={choice}")
        feeds = {"x": pictures[1][:1]}
        outputs.append(outputs_in_onnxruntime(tmp_path / choice / "model.onnx", feeds)[0])
    assert 60 < decibels(*outputs) < np.inf


def test_corners_without_a_grid_are_recognised(pictures, tmp_path):
    starts = np.linspace(2, 50, 10)
    rows = np.stack([starts, starts, starts + 4, starts + 4, np.full(10, 0.9)], 1)
    net = Net((1, 3, SIZE, SIZE))
    features = net.node("Flatten", net.node("GlobalAveragePool", net.conv("x", 3, 4, "stem")))
    flat = net.node("Gemm", features, net.constant(np.zeros((4, 50))), net.constant(rows.ravel()))
    model = net.save(tmp_path / "model.onnx", net.node("Reshape", flat, net.integers(1, 10, 5)))
    image = min(pictures[0].iterdir())
    found = detections(model, image, tmp_path / "out", "detect.head=yolov8", *PLAIN)
    assert np.allclose([one["bbox"][2:] for one in found], np.full((10, 2), 4), atol=0.01)
