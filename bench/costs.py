"""Times single steps of random sizes in each runtime, fits a rate to each measure of their work,
and writes bitflock/targets/cost_tables.cpp. It needs a quiet machine with VNNI."""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from runtimes import compile_in_openvino, cpu_kinds, cpu_name, import_openvino, onnxruntime_options
from scipy.optimize import nnls

TABLES = Path(__file__).resolve().parent.parent / "bitflock/targets/cost_tables.cpp"
RUNS = 7
ROUNDS, LAYERS_IN_A_ROUND = 24, 3
CONVERSIONS = {
    "QuantizeLinear": "quantize",
    "FakeQuantize": "quantize",
    "DequantizeLinear": "dequantize",
    "ReorderInput": "transpose",
    "ReorderOutput": "transpose",
    "Reorder": "transpose",
    "Transpose": "transpose",
}
RANDOM, SIZES = np.random.default_rng(0), random.Random(0)
BALLAST = np.ones(1 << 19, np.float32)

# As `Work` in targets/costs.h: calls, multiply-adds, outputs, inputs, weights and rows.
Work = Sequence[float]


class Probe:
    """A model around one step, in float or between quantizers."""

    def __init__(self, integer: bool) -> None:
        self.integer = integer
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: dict[str, Sequence[int]] = {}
        self.has_stem = False

    def constant(self, values: Any, kind: type = np.float32) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, kind), name))
        return name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def rounded(self, x: str, scale: float = 0) -> str:
        if not self.integer:
            return x
        rest = self.constant(scale or RANDOM.uniform(0.02, 0.03)), self.constant(99, np.uint8)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *rest), *rest)

    def input(self, *sizes: int, scale: float = 0) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = sizes
        return self.rounded(name, scale)

    def weights(self, *sizes: int) -> str:
        codes = RANDOM.integers(-60, 60, sizes)
        if not self.integer:
            return self.constant(codes / 500)
        rest = self.constant([0.002] * sizes[0]), self.constant([0] * sizes[0], np.int8)
        return self.node("DequantizeLinear", self.constant(codes, np.int8), *rest, axis=0)

    def stem(self, channels: int, side: int) -> str:
        """A map in the layout that the runtime's convolutions leave it in."""
        self.has_stem = True
        x = self.node("Conv", self.input(1, 16, side, side), self.weights(channels, 16, 1, 1))
        return self.rounded(x, 0.1)

    def file(self) -> bytes:
        """It also has two steps on single numbers, which show what a profiler adds to a step."""
        # A quantizer at the end gives codes, as it would to a next layer.
        last = self.nodes[-2 if self.nodes[-1].op_type == "DequantizeLinear" else -1].output[0]
        self.inputs["idle"] = [1]
        idle = self.node("Neg", "idle"), self.node("Max", *["idle"] * 8)
        outputs = [onnx.ValueInfoProto(name=name) for name in (last, *idle)]
        inputs = [helper.make_tensor_value_info(n, 1, sizes) for n, sizes in self.inputs.items()]
        graph = helper.make_graph(self.nodes, "probe", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 17)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        return bytes(model.SerializeToString())

    def cool(self) -> None:
        """Within a model, a layer does not find its weights in the nearest caches."""
        if sum(len(tensor.raw_data) for tensor in self.constants) > 20000:
            BALLAST.max()

    def feeds(self) -> dict[str, Any]:
        return {name: RANDOM.random(sizes, np.float32) for name, sizes in self.inputs.items()}


def pick(*choices: int) -> int:
    return SIZES.choice(choices)


def side_for(channels: int) -> int:
    """As in real networks, wide maps are small."""
    sides = (1, 4, 7, 10, 14, 20, 28, 40, 56, 80, 112, 160)
    return pick(*[side for side in sides if channels * side**2 < 1e6 and channels * side > 100])


def padded(count: int) -> int:
    return math.ceil(count / 16) * 16


WIDTHS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 480)


def layer(probe: Probe, channels: int, filters: int, kernel: int, groups: int = 1) -> Work:
    side, stride = side_for(max(channels, filters, 16)), pick(1, 1, 2) if kernel > 1 else 1
    length, pixels = channels // groups * kernel**2, math.ceil(side / stride) ** 2
    layout = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": groups}
    weights = probe.weights(filters, channels // groups, kernel, kernel)
    probe.rounded(probe.node("Conv", probe.input(1, channels, side, side), weights, **layout))
    products = pixels * length * padded(filters)
    return 1, products, pixels * filters, pixels * length, filters * length, pixels


def depthwise(probe: Probe, channels: int) -> Work:
    return layer(probe, channels, channels, pick(3, 3, 5, 7), channels)


def product(probe: Probe) -> Work:
    channels, filters = pick(*WIDTHS, 768), pick(*WIDTHS, 768)
    rows = side_for(max(channels, filters)) ** 2
    probe.node("Gemm", probe.input(rows, channels), probe.weights(filters, channels), transB=1)
    weights = filters * channels
    return 1, rows * channels * padded(filters), rows * filters, rows * channels, weights, rows


def on_a_map(build: Callable[[Probe, int, int], object], growth: float = 1, taps: int = 0) -> Any:
    """It gives `growth` times as many pixels as it gets, and reads `taps` for each value."""

    def sample(probe: Probe) -> Work:
        channels = pick(16, 32, 48, 64, 96, 128, 256, 480)
        side = max(4, side_for(channels) // 2 * 2)
        build(probe, channels, side)
        pixels = side**2 * growth
        return 1, 0, pixels * channels, pixels * channels * taps, 0, pixels

    return sample


def plainly(op: str, count: int = 1, **attributes: Any) -> Callable[[Probe, int, int], object]:
    return lambda probe, channels, side: probe.rounded(
        probe.node(op, *[probe.input(1, side, side, channels) for _ in range(count)], **attributes)
    )


def after_stem(op: str, **attributes: Any) -> Callable[[Probe, int, int], object]:
    def build(probe: Probe, channels: int, side: int) -> None:
        more = ["", probe.constant([1, 1, 2, 2])] if op == "Resize" else []
        probe.rounded(probe.node(op, probe.stem(channels, side), *more, **attributes), 0.1)

    return build


def channel_gate(probe: Probe, channels: int, side: int) -> None:
    sizes = [(1, n, n, channels) if probe.integer else (1, channels, n, n) for n in (side, 1)]
    probe.rounded(probe.node("Mul", *[probe.input(*own) for own in sizes]))


def concat(probe: Probe, channels: int, side: int) -> None:
    sizes = (1, side, side, channels // 2) if probe.integer else (1, channels // 2, side, side)
    halves = probe.input(*sizes), probe.input(*sizes)
    probe.rounded(probe.node("Concat", *halves, axis=3 if probe.integer else 1))


def move(probe: Probe, channels: int, side: int) -> None:
    axis = 3 if probe.integer else 1
    sizes = (1, side, side, 2 * channels) if probe.integer else (1, 2 * channels, side, side)
    bounds = [probe.constant([value], np.int64) for value in (0, channels, axis)]
    probe.rounded(probe.node("Slice", probe.input(*sizes, scale=0.1), *bounds), 0.1)


def swish(probe: Probe, channels: int, side: int) -> None:
    x = probe.input(1, side, side, channels)
    probe.node("Mul", x, probe.node("Sigmoid", x))


def layer_norm(probe: Probe, channels: int, side: int) -> None:
    gains = probe.constant([1] * channels), probe.constant([0] * channels)
    probe.node("LayerNormalization", probe.input(1, side, side, channels), *gains)


WINDOW = {"kernel_shape": [3, 3], "pads": [1] * 4}
LAYERS: dict[str, Callable[[Probe], Work]] = {
    "conv": lambda probe: layer(probe, pick(*WIDTHS[:-1]), pick(*WIDTHS[:-1]), 3),
    "narrow_conv": lambda probe: layer(probe, pick(1, 3, 3), pick(*WIDTHS[:7]), pick(3, 3, 5, 7)),
    "pointwise": lambda probe: layer(probe, pick(*WIDTHS, 960), pick(*WIDTHS, 960), 1),
    "depthwise": lambda probe: depthwise(probe, pick(16, 32, 48, 64, 96, 144, 240, 480, 960)),
    "odd_depthwise": lambda probe: depthwise(probe, pick(8, 24, 40, 72, 88, 120, 200)),
    "product": product,
}
WITH_INTEGER_FORM = {
    "add": on_a_map(plainly("Add", 2)),
    "multiply": on_a_map(plainly("Mul", 2)),
    "channel_gate": on_a_map(channel_gate),
    "curve": on_a_map(plainly("Sigmoid")),
    "concat": on_a_map(concat),
    "move": on_a_map(move),
    "resize": on_a_map(after_stem("Resize"), 4),
    "max_pool": on_a_map(after_stem("MaxPool", **WINDOW), 1, 9),
    "average_pool": on_a_map(after_stem("AveragePool", **WINDOW), 1, 9),
    "global_pool": on_a_map(after_stem("GlobalAveragePool")),
}
ONLY_FLOAT = {"swish": on_a_map(swish), "normalize": on_a_map(layer_norm)}

# Each step's type, its nanoseconds, and the size of its result if the runtime tells.
Steps = list[tuple[str, float, int]]


def in_onnxruntime(probe: Probe) -> Steps:
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime_options()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(probe.file(), options)
        feeds = probe.feeds()
        for _ in range(RUNS):
            probe.cool()
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    times: dict[tuple[str, str, int, int], list[int]] = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            about = event["args"]
            (sizes,) = about["output_type_shape"][0].values()
            step = about["op_name"], math.prod(sizes), len(about["input_type_shape"])
            times[event["name"], *step].append(event["dur"])
    steps = [(*step[1:], 1000 * float(np.mean(sorted(own)[:3]))) for step, own in times.items()]
    # Unprofiled, the idle steps take 0.4 and 2.7 microseconds. The profiler notes each input.
    idle = {op: time for op, _, _, time in steps}
    added = idle["Neg"] - 400, idle["Max"] - 2700
    return [
        (op, max(0, time - added[0] - (added[1] - added[0]) * (inputs - 1) / 7), size)
        for op, size, inputs, time in steps
        if op not in ("Neg", "Max")
    ]


def in_openvino(probe: Probe) -> Steps:
    request = compile_in_openvino(probe.file(), PERF_COUNT=True).create_infer_request()
    feeds = probe.feeds()
    for _ in range(3 * RUNS):  # it gives the mean, in which the first run counts
        probe.cool()
        request.infer(feeds)
    steps = [(step.node_type, step.real_time.total_seconds()) for step in request.profiling_info]
    layers = [step for step in steps if step[0] in ("Convolution", "FullyConnected")]
    own = layers if layers and not probe.has_stem else steps
    return [(op, 1e9 * seconds, 0) for op, seconds in own]


def fitted(samples: list[tuple[Work, float]]) -> list[float]:
    """The rates of least relative error. Profilers count whole microseconds."""
    if not samples:
        return [0] * 6
    weights = 1 / np.array([nanoseconds + 3000 for _, nanoseconds in samples])
    work = np.array([own for own, _ in samples]) * weights[:, None]
    units = work.max(0) + 1e-30
    rates, _ = nnls(work / units, np.array([time for _, time in samples]) * weights)
    return [float(f"{rate:.3g}") for rate in rates / units]


def measure(runtime: str) -> dict[str, list[list[float]]]:
    profile = in_onnxruntime if runtime == "onnxruntime" else in_openvino
    samples: dict[tuple[str, bool], list[tuple[Work, float]]] = defaultdict(list)
    turns = [*LAYERS.items()] * LAYERS_IN_A_ROUND + [*(WITH_INTEGER_FORM | ONLY_FLOAT).items()]
    # In rounds, and with both forms side by side, since a machine's speed drifts.
    for kind, sample in turns * ROUNDS:
        has_integer_form = kind in LAYERS or (kind not in ONLY_FLOAT and runtime == "onnxruntime")
        seed = SIZES.getrandbits(32)
        for integer in (False, True)[: 1 + has_integer_form]:
            SIZES.seed(seed)
            probe = Probe(integer)
            work, own = sample(probe), 0.0
            for op, time, size in profile(probe):
                if op in CONVERSIONS and size > 0:
                    is_codes = integer and op == "Transpose"
                    samples[CONVERSIONS[op], is_codes].append(((1, 0, size, 0, 0, 0), time))
                elif op not in CONVERSIONS and not (probe.has_stem and "Conv" in op):
                    own += time
            samples[kind, integer].append((work, own))
    kinds = [*LAYERS, *WITH_INTEGER_FORM, *ONLY_FLOAT, "quantize", "dequantize", "transpose"]
    return {kind: [fitted(samples[kind, integer]) for integer in (False, True)] for kind in kinds}


def table_of(runtime: str) -> str:
    text = f"\nconst std::vector<CostTable>& {runtime}_costs() {{\n"
    text += "  static const std::vector<CostTable> tables = {\n"
    for cpu, environment in cpu_kinds().items():
        words = [sys.executable, __file__, "--only", runtime]
        rows = json.loads(subprocess.check_output(words, env=environment))
        text += f'    {{"{cpu}", {{\n'
        for kind, forms in rows.items():
            rates = ", ".join("{" + ", ".join(f"{rate:g}" for rate in own) + "}" for own in forms)
            text += f"      {{StepKind::{kind}, {{{rates}}}}},\n"
        text += "    }},\n"
    return text + "  };\n  return tables;\n}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="print one runtime's rates on this CPU as JSON")
    if runtime := parser.parse_args().only:
        print(json.dumps(measure(runtime)))
        return 0
    if len(cpu_kinds()) < 2:
        sys.exit("this machine has no VNNI, or cannot hide it")
    versions = onnxruntime.__version__, import_openvino().__version__.split("-")[0]
    TABLES.write_text(
        "// Written by bench/costs.py, with ONNX Runtime {} and OpenVINO {}.\n".format(*versions)
        + f"// The CPU was an {cpu_name()}; for AVX2, its later instructions were hidden.\n\n"
        + '#include "bitflock/targets/costs.h"\n\nnamespace bitflock {\n\n'
        + "// NOLINTBEGIN(modernize-use-std-numbers): a rate may be near one by chance\n"
        + "// clang-format off"
        + table_of("onnxruntime")
        + table_of("openvino")
        + "// clang-format on\n// NOLINTEND(modernize-use-std-numbers)\n"
        + "\n}  // namespace bitflock\n"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
