"""Fewer and more bits, layer by layer, and the corrections that make them work."""

import numpy as np
import onnx
import pytest

from support import (
    PLAIN,
    Net,
    bitflock,
    decibels,
    error_of,
    float_convolutions,
    inspect,
    operators_in,
    outputs_in_onnxruntime,
    predict_array,
    quantize,
    run_in_onnxruntime,
    run_stage,
    weights_of,
)

NO_CORRECTIONS = ["quant.equalize=false", "quant.correct_bias=false", "quant.rounding=nearest"]


def bits_in(model):
    return {
        layer["node"]: (layer["bits"], layer["activation_bits"])
        for layer in inspect(model)["layers"]
    }


def sqnr_of(model, data, out, *settings, command="calibrate"):
    return run_stage(command, model, data, out, *PLAIN, *settings)["metrics"]["sqnr"]


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_few_bits_run_in_integers_and_stay_few_in_further_training(
    bits, model, data, images, tmp_path
):
    settings = [f"quant.weight_bits={bits}", f"quant.activation_bits={bits}"]
    first = quantize("calibrate", model, data, tmp_path / "first", *settings)
    for quantized in (first, quantize("qat", first, data, tmp_path, "train.lr=0.02")):
        assert bits_in(quantized) == {
            "stem.conv": (8, 8),
            "block.conv": (bits, bits),
            "depthwise": (8, bits),
            "fc": (8, 8),
        }
        theirs = run_in_onnxruntime(quantized, images, tmp_path / "optimized.onnx")
        assert float_convolutions(tmp_path / "optimized.onnx") == 0
        np.testing.assert_allclose(predict_array(quantized, images, tmp_path), theirs, atol=1e-4)

        loaded = onnx.load(quantized)
        (codes,) = (w for w in loaded.graph.initializer if w.name.startswith("block.conv.weight_q"))
        assert codes.data_type == (onnx.TensorProto.INT4 if bits <= 4 else onnx.TensorProto.INT8)
        assert abs(onnx.numpy_helper.to_array(codes).astype(int)).max() == 2 ** (bits - 1) - 1
        (layer,) = (node for node in loaded.graph.node if node.name == "depthwise")
        loaded.graph.output.add().name = layer.input[0]
        _, read = outputs_in_onnxruntime(loaded.SerializeToString(), {"x": images})
        assert 1 < len(np.unique(read)) <= 2**bits


@pytest.mark.parametrize("target", ["onnxruntime", "tidl"])
def test_sixteen_bits_are_closer_than_eight(target, branching, data, images, tmp_path):
    exact = run_in_onnxruntime(branching, images)
    narrow, wide = (
        quantize(
            "qat",
            branching,
            data,
            tmp_path / bits,
            f"quant.activation_bits={bits}",
            f"quant.target={target}",
        )
        for bits in ("8", "16")
    )
    theirs = run_in_onnxruntime(wide, images)
    assert decibels(theirs, exact) > decibels(run_in_onnxruntime(narrow, images), exact) + 1
    assert decibels(predict_array(wide, images, tmp_path), theirs) > 60
    assert set(bits_in(wide).values()) == {(8, 16)}


def test_layers_get_their_own_bits_by_name_or_pattern(branching, data, tmp_path):
    layers = "quant.layers=[s*=w6, second.weight=w3a5, up=float, head=a16]"
    bits = bits_in(quantize("qat", branching, data, tmp_path, "quant.weight_bits=4", layers))
    assert {name: weights for name, (weights, _) in bits.items()} == {
        "stem": 6,
        "first": 4,
        "second": 3,
        "shortcut": 6,
        "wide": 4,
        "up": 32,
        "head": 8,
    }
    assert (bits["second"][1], bits["head"][1]) == (5, 16)


def test_the_last_arithmetic_is_quantized_only_if_it_is_named(data, tmp_path):
    net = Net()
    model = net.save(
        tmp_path / "float.onnx", net.node("Sigmoid", net.conv("x", 3, 4, "conv"), name="gate")
    )
    for pattern, last in (("*", "Sigmoid"), ("gate", "DequantizeLinear")):
        quantized = quantize(
            "calibrate", model, data, tmp_path, f"quant.layers=[{pattern}=a8]", "--force"
        )
        assert operators_in(quantized)[-1] == last


def save_uneven_model(path, clip):
    """Half of its first channels are 100 times weaker, which a depthwise layer makes up for."""
    net = Net()
    gains = np.array([1, 0.01] * 4).reshape(8, 1, 1, 1)
    tensor = net.node(
        "Conv", "x", net.constant(abs(net.random.normal(0, 0.5, (8, 3, 3, 3))) * gains), name="stem"
    )
    tensor = (
        net.node("Clip", tensor, net.constant(0), net.constant(6))
        if clip
        else net.node("Relu", tensor)
    )
    weights = net.constant(net.random.normal(0, 0.3, (8, 1, 3, 3)) / gains)
    tensor = net.node("Relu", net.node("Conv", tensor, weights, name="depthwise", group=8))
    tensor = net.node("Relu", net.conv(tensor, 8, 8, "mix", 1))
    return net.save(path, net.conv(tensor, 8, 4, "head"))


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("per_channel", ["true", "false"])
def test_equalization_rescues_weak_channels_by_default(clip, per_channel, data, tmp_path):
    model = save_uneven_model(tmp_path / "float.onnx", clip)
    settings = [f"quant.per_channel={per_channel}", "quant.guard=false"]
    plain = sqnr_of(model, data, tmp_path / "plain", *settings, *NO_CORRECTIONS)
    assert sqnr_of(model, data, tmp_path / "default", *settings) > plain + 8


@pytest.mark.parametrize("clip", [False, True])
def test_equalization_leaves_the_float_model_as_it_was(clip, data, images, tmp_path):
    model = save_uneven_model(tmp_path / "float.onnx", clip)
    settings = ["quant.equalize=true", "quant.layers=[*=float]", "eval.split=train"]
    equalized = quantize("calibrate", model, data, tmp_path, *settings)
    assert not np.allclose(weights_of(equalized)["c0"], weights_of(model)["c0"])
    assert decibels(run_in_onnxruntime(equalized, images), run_in_onnxruntime(model, images)) > 100


def test_bias_correction_restores_each_channels_mean(branching, data, images, tmp_path):
    exact = run_in_onnxruntime(branching, images)

    def shift(correct):
        settings = ["quant.weight_bits=3", "quant.equalize=false", f"quant.correct_bias={correct}"]
        quantized = quantize("calibrate", branching, data, tmp_path / correct, *settings)
        return abs((run_in_onnxruntime(quantized, images) - exact).mean((0, 2, 3))).max()

    assert shift("true") < shift("false") / 20


@pytest.mark.parametrize("setting", ["quant.weight_bits=3", "quant.per_channel=false"])
def test_compensated_rounding_beats_the_nearest_and_cannot_saturate(
    setting, branching, data, tmp_path
):
    settings = [
        setting,
        "quant.activation_bits=16",
        "quant.equalize=false",
        "quant.correct_bias=true",
    ]
    nearest, compensated = (
        sqnr_of(branching, data, tmp_path / kind, *settings, f"quant.rounding={kind}")
        for kind in ("nearest", "compensated")
    )
    assert compensated > nearest + 1
    assert inspect(tmp_path / "compensated/model.onnx")["violations"] == []


def test_learned_rounding_beats_the_nearest_and_picks_only_neighbours(branching, data, tmp_path):
    settings = ["quant.weight_bits=3", *NO_CORRECTIONS]
    nearest = sqnr_of(branching, data, tmp_path / "nearest", *settings)
    learned = ["quant.rounding=learned", "quant.rounding_steps=200"]
    assert sqnr_of(branching, data, tmp_path / "learned", *settings, *learned) > nearest + 3
    stored = weights_of(tmp_path / "learned/model.onnx")
    steps = weights_of(branching)["second.weight"] / stored["second.weight_s"].reshape(-1, 1, 1, 1)
    assert 0.5 < abs(stored["second.weight_q3"].astype(int) - steps.clip(-3, 3)).max() <= 1


@pytest.fixture
def fragile(tmp_path):
    """It tells the tints apart, but one layer hides them beside a huge weight on a dead channel."""
    net = Net()

    def copy(tensor, name, weights):
        return net.node(
            "Relu", net.node("Conv", tensor, net.constant(weights[..., None, None]), name=name)
        )

    hiding = np.eye(4)
    hiding[:, 3] = 1000
    tensor = copy(copy("x", "stem", np.eye(4, 3)[[2, 1, 0, 3]]), "before", np.eye(4))
    tensor = copy(copy(tensor, "fragile", hiding), "after", np.eye(4))
    features = net.node("Flatten", net.node("GlobalAveragePool", tensor))
    return net.save(
        tmp_path / "float.onnx", net.node("MatMul", features, net.constant(np.eye(4, 3)), name="fc")
    )


def test_inspect_ranks_the_fragile_layer_first(fragile, data):
    damage = inspect(fragile, "--data", data, *PLAIN)["damage"]
    assert (damage[0]["node"], len(damage)) == ("fragile", 5)
    assert damage[0]["sqnr"] < damage[1]["sqnr"] - 20
    assert inspect(fragile, "--data", data, *PLAIN, "--workers=3")["damage"] == damage


@pytest.mark.parametrize("command", ["calibrate", "qat"])
def test_max_drop_raises_only_the_layer_that_needs_it(command, fragile, data, tmp_path):
    settings = [*PLAIN, *NO_CORRECTIONS, *["train.steps=3"] * (command == "qat")]
    plain = run_stage(command, fragile, data, tmp_path / "plain", *settings, "quant.guard=false")
    assert plain["metrics"]["top1"] < 50
    summary = run_stage(command, fragile, data, tmp_path / "run", *settings, "quant.max_drop=0.5")
    assert summary["metrics"]["top1"] == summary["baseline"]["top1"] == 100
    assert [
        name for name, bits in bits_in(tmp_path / "run/model.onnx").items() if bits[0] != 8
    ] == ["fragile"]


def test_max_drop_fails_clearly_where_the_target_has_no_way_out(fragile, data, tmp_path):
    settings = [*PLAIN, *NO_CORRECTIONS, "quant.max_drop=0.5", "quant.target=tidl"]
    message = error_of(
        "calibrate", fragile, "--data", data, "--out", tmp_path / "run", *settings, status=1
    )
    assert "quant.max_drop=0.5 cannot be met" in message
    assert not (tmp_path / "run/model.onnx").exists()


def test_live_batch_normalization_starts_as_the_folded_model_and_ends_folded(
    model, data, images, tmp_path
):
    calibrated = run_in_onnxruntime(quantize("calibrate", model, data, tmp_path), images)

    def trained(name, *settings):
        quantized = quantize(
            "qat", model, data, tmp_path / name, "quant.batch_norm=live", *settings
        )
        assert "BatchNormalization" not in operators_in(quantized)
        assert inspect(quantized)["violations"] == []
        return decibels(run_in_onnxruntime(quantized, images), calibrated)

    # Without any learning, only the statistics move: augmented images have black borders.
    assert trained("frozen", "train.lr=0", "quant.freeze_norm=0") > 60
    assert 5 < trained("live", "train.lr=0", "quant.freeze_norm=1") < 40
    assert trained("learning", "train.lr=0.001", "train.steps=60", "data.augment=[]") > 20


def test_frozen_ranges_stay_while_the_weights_go_on(model, data, tmp_path):
    before = weights_of(quantize("calibrate", model, data, tmp_path))
    for share, scales_stay in (("0", True), ("0.5", False)):
        settings = ["train.lr=0.01", f"quant.freeze_ranges={share}"]
        after = weights_of(quantize("qat", model, data, tmp_path / share, *settings))
        same = {name: np.array_equal(before[name], after[name]) for name in before}
        assert all(same[name] for name in same if name.endswith("_s")) == scales_stay
        assert not same["block.conv.weight_q"]


def test_a_recipe_takes_the_layers_as_a_list(model, data, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "stages: [calibrate]\nquant:\n  layers:\n    - block = W4\n    - '*wise=float'\n"
    )
    bitflock("run", recipe, "--model", model, "--data", data, "--out", tmp_path / "run")
    bitflock("run", tmp_path / "run/recipe.yaml", "--out", tmp_path / "again")
    assert [weights for weights, _ in bits_in(tmp_path / "again/model.onnx").values()] == [
        8,
        4,
        32,
        8,
    ]


@pytest.mark.parametrize("setting", ["target: tidl", "weight_bits: 4"])
def test_a_later_stage_follows_what_an_earlier_one_quantized(setting, model, data, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"stages:\n  - calibrate:\n      quant: {{{setting}}}\n  - qat\n")
    bitflock(
        "run",
        recipe,
        "--model",
        model,
        "--data",
        data,
        "--out",
        tmp_path / "two",
        *PLAIN,
        "train.steps=10",
    )
    one = quantize("qat", model, data, tmp_path, "quant." + setting.replace(": ", "="))
    assert (tmp_path / "two/model.onnx").read_bytes() == one.read_bytes()


def test_a_shortcut_keeps_8_bits_where_the_layers_read_fewer(data, images, tmp_path):
    net = Net()
    x = net.node("Relu", net.conv("x", 3, 8, "stem"))
    # The branch adds next to nothing, so all that reaches the end has gone through the shortcut.
    x = net.node("Relu", net.node("Add", x, net.conv(x, 8, 8, "branch", gain=1e-6)))
    model = net.save(tmp_path / "float.onnx", net.conv(x, 8, 4, "head"), ("N", 4, 16, 16))
    written = quantize("qat", model, data, tmp_path, "quant.activation_bits=2", "train.lr=0")
    report = inspect(written)
    assert [layer["activation_bits"] for layer in report["layers"]] == [8, 2, 8]
    assert report["violations"] == []
    shipped = run_in_onnxruntime(written, images)
    assert decibels(shipped, run_in_onnxruntime(model, images)) > 25
    assert decibels(predict_array(written, images, tmp_path), shipped) > 50
