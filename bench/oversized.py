"""Inputs past each limit of docs/limits.md, all small or sparse on disk. Tests use them too.

Each maker fills an empty folder, and returns the command that must be refused.
"""

import ctypes
import gzip
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures/format-1"
CLASSIFIER = FIXTURES / "float.onnx"
GIB = 1 << 30
DEEP = 400_000

Command = list[object]


@dataclass(frozen=True)
class Case:
    make: Callable[[Path], Command]
    message: str


def written(path: Path, content: bytes | str, size: int = 0) -> Path:
    """Zeros that take no room on disk follow, up to `size`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.truncate(max(size, file.tell()))
    return path


def predicting(name: str, content: Callable[[], bytes], folder: Path) -> Command:
    image = written(folder / name, content())
    return ["predict", CLASSIFIER, image, "--out", folder / "out", "data.normalize=unit"]


def inspecting(name: str, content: Callable[[], bytes | str], folder: Path) -> Command:
    return ["inspect", written(folder / name, content())]


# Models


def port(name: str, sizes: Sequence[int] = (1, 3, 8, 8)) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)


def model_of(
    nodes: Sequence[onnx.NodeProto] = (),
    tensors: Sequence[TensorProto] = (),
    sizes: Sequence[int] = (1, 3, 8, 8),
    metadata: dict[str, str] | None = None,
) -> bytes:
    """Adds a tensor "c", which the nodes or tensors give, to its input."""
    tensors = tensors if nodes or tensors else [numpy_helper.from_array(np.ones(1, "f4"), "c")]
    nodes = [*nodes, helper.make_node("Add", ["x", "c"], ["y"])]
    graph = helper.make_graph(nodes, "g", [port("x", sizes)], [port("y", sizes)], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, metadata or {})
    return bytes(model.SerializeToString())


def field(number: int, content: bytes) -> bytes:
    """In protobuf's format, since its library would refuse to build these models."""
    length, size = bytearray(), len(content)
    while size >= 128:
        length.append(size % 128 + 128)
        size //= 128
    return bytes([number << 3 | 2, *length, size]) + content


def nested_graphs(depth: int) -> bytes:
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))  # a node, its attribute, and that one's graph
    return model_of() + field(7, graph)


def external_tensor(name: str, location: str, values: int = 1) -> TensorProto:
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[values])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def much_external_data(folder: Path) -> Command:
    written(folder / "data", b"", GIB)
    tensors = [external_tensor(name, "data", GIB // 4) for name in "abc"]
    return ["inspect", written(folder / "m.onnx", model_of(tensors=tensors))]


def claiming(*sizes: int) -> bytes:
    return model_of(tensors=[TensorProto(name="c", data_type=TensorProto.FLOAT, dims=sizes)])


def folding(op: str, *inputs: Any, **attributes: Any) -> bytes:
    tensors = [
        numpy_helper.from_array(np.asarray(value), f"i{i}") for i, value in enumerate(inputs)
    ]
    node = helper.make_node(op, [tensor.name for tensor in tensors], ["c"], **attributes)
    return model_of([node], tensors)


def onnx_case(content: Callable[[], bytes], message: str) -> Case:
    return Case(partial(inspecting, "m.onnx", content), message)


ONE = np.ones((1, 1), np.float32)
WIDE = [32768, 32768]
FOLDED = "over the limit of 2048 MiB"
MODELS = {
    "model file": Case(
        lambda folder: ["inspect", written(folder / "m.onnx", model_of(), 3 * GIB)],
        "larger than the limit of 2 GiB",
    ),
    "external data": Case(much_external_data, "larger than the limit of 2 GiB"),
    "nodes": onnx_case(
        lambda: model_of() + field(7, field(1, b"") * 5_000_000), "more nodes than the limit"
    ),
    "initializers": onnx_case(
        lambda: model_of() + field(7, field(5, b"") * 6_000_000), "attributes than the limit"
    ),
    "subgraphs": onnx_case(partial(nested_graphs, 1000), "nested deeper than the limit of 16"),
    "initializer's size": onnx_case(partial(claiming, *WIDE), "do not fit its shape"),
    "empty initializer's size": onnx_case(partial(claiming, 0, GIB, GIB, GIB), "impossible shape"),
    "initializer's axes": onnx_case(partial(claiming, *[1] * 100), "more axes than the limit"),
    "declared input": onnx_case(
        lambda: model_of(sizes=[100_000, 3, 224, 224]), "over the limit of 536870912 values"
    ),
    "ConstantOfShape": onnx_case(partial(folding, "ConstantOfShape", WIDE), FOLDED),
    "Expand": onnx_case(partial(folding, "Expand", ONE, WIDE), FOLDED),
    "Tile": onnx_case(partial(folding, "Tile", ONE, WIDE), FOLDED),
    "Range": onnx_case(partial(folding, "Range", 0, GIB, 1), FOLDED),
    "Pad": onnx_case(partial(folding, "Pad", ONE, [0, 0, 0, GIB]), FOLDED),
    "broadcast": onnx_case(
        partial(folding, "Mul", np.ones((32768, 1), "f4"), np.ones(32768, "f4")), FOLDED
    ),
    "Split": onnx_case(partial(folding, "Split", ONE, num_outputs=GIB), "outputs than the limit"),
    "metadata's nesting": onnx_case(
        lambda: model_of(metadata={"bitflock.classes": "[" * DEEP}), "limit of 64 levels"
    ),
    "metadata's length": onnx_case(
        lambda: model_of(metadata={"bitflock.classes": " " * 17_000_000}), "limit of 16 MiB"
    ),
}


# Darknet files and weights


def cfg_case(layers: str, repeats: int, message: str) -> Case:
    start = "[net]\nwidth=32\nheight=32\n[conv]\n"
    return Case(partial(inspecting, "m.cfg", lambda: start + layers * repeats), message)


def large_darknet_weights(folder: Path) -> Command:
    written(folder / "m.cfg", "[net]\nwidth=32\nheight=32\n[conv]\n")
    return ["inspect", written(folder / "m.weights", b"", 3 * GIB)]


def safetensors(header: str, stored: int = 0) -> bytes:
    return struct.pack("<Q", len(header)) + header.encode() + bytes(stored)


def shared_bytes() -> bytes:
    entry = {"dtype": "F32", "shape": [1 << 18], "data_offsets": [0, 1 << 20]}
    return safetensors(json.dumps({f"w{i}": entry for i in range(4000)}), 1 << 20)


def archive(members: dict[str, bytes], claim: int | None = None) -> bytes:
    """Its directory may claim another size for each member."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
            zipped.getinfo(name).file_size = claim or len(content)
    return file.getvalue()


def repeated_value() -> bytes:
    """What torch.save writes for {"w": torch.zeros(1).expand(GIB)}."""
    storage = b"(U\7storagectorch\nFloatStorage\nU\x010U\3cpuK\1tQ"
    layout = b"K\0J" + struct.pack("<i", GIB) + b"\x85K\0\x85"
    pickled = b"}U\1wctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tRs."
    return archive({"m/data.pkl": pickled, "m/data/0": bytes(4)})


def weights_case(content: Callable[[], bytes], message: str) -> Case:
    return Case(partial(inspecting, "m.pth", content), message)


WEIGHTS = {
    "cfg's length": cfg_case("#", 2 << 20, "limit of 1 MiB"),
    "cfg's layers": cfg_case("[dropout]\n", 20_000, "limit of 10000 layers"),
    "cfg's weights": cfg_case("[conv]\nfilters=4096\n", 40, "limit of 2 GB"),
    "cfg's channels": cfg_case("[route]\nlayers=-1,-1\n", 70, "channels grow past the limit"),
    "cfg's scale": cfg_case("[upsample]\n", 70, "scaled by more than the limit"),
    "cfg's list": cfg_case("[route]\nlayers=" + "0," * 1000, 1, "more numbers than the limit"),
    "Darknet weights": Case(large_darknet_weights, "larger than the limit of 2 GiB"),
    "safetensors' header": weights_case(
        lambda: safetensors('{"a":[' + "0," * 9_000_000 + "0]}"), "limit of 16 MiB"
    ),
    "safetensors' nesting": weights_case(
        lambda: safetensors('{"a":' + "[" * DEEP), "limit of 64 levels"
    ),
    "safetensors' shared bytes": weights_case(shared_bytes, "claim more bytes than it has"),
    "pth's members": weights_case(
        lambda: archive({"m/data.pkl": b"N."}, 3 * GIB), "more than the limit of 2 GiB"
    ),
    "pth's false size": weights_case(lambda: archive({"m/data.pkl": b"N."}, GIB), "damaged"),
    "pth's values": weights_case(lambda: b"\x80\2" + b"]" * 5_000_000, "values than the limit"),
    "pth's repeated value": weights_case(repeated_value, "but only 1 are stored"),
}


# Images and arrays


def with_size(kind: str, old: bytes, new: bytes) -> bytes:
    Image.new("RGB", (21, 21)).save(file := io.BytesIO(), kind)
    return file.getvalue().replace(old, new, 1)


def large_png() -> bytes:
    content = with_size("PNG", struct.pack(">2I", 21, 21), struct.pack(">2I", 30000, 30000))
    return content[:29] + struct.pack(">I", zlib.crc32(content[12:29])) + content[33:]


def tiff(side: int, tile: int = 0) -> bytes:
    """Gray and deflated, with 16 bytes for its pixels."""
    tags = {256: side, 257: side, 258: 8, 259: 8, 262: 1}
    tags |= {322: tile, 323: tile, 324: 8, 325: 16} if tile else {273: 8, 278: side, 279: 16}
    entries = b"".join(struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I16xH", 24, len(tags)) + entries + bytes(4)


def npy(*sizes: int) -> bytes:
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {sizes}, }}\n"
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header.encode() + bytes(4)


def gzipped_zeros(start: bytes, gibibytes: int) -> bytes:
    # Readers join the members of a gzip file.
    return gzip.compress(start) + gzip.compress(bytes(1 << 20)) * (1024 * gibibytes)


def idx_case(images: Sequence[int], labels: int, message: str) -> Case:
    def make(folder: Path) -> Command:
        for name, sizes in (("images-idx3", images), ("labels-idx1", [labels])):
            header = struct.pack(f">HBB{len(sizes)}I", 0, 8, len(sizes), *sizes)
            written(folder / f"train-{name}-ubyte.gz", gzipped_zeros(header, 3))
        return ["eval", CLASSIFIER, "--data", folder]

    return Case(make, message)


def deflated_array(folder: Path) -> Command:
    """The directory says what a true one of 3 GiB would, and the file is as long."""
    noise = np.random.default_rng(0).bytes(4 << 20)
    content = archive({"x.npy": npy(1 << 20, 3, 16, 16) + noise}, 3 * GIB + 1000)
    return ["eval", CLASSIFIER, "--data", written(folder / "a.npz", content)]


def file_case(name: str, content: Callable[[], bytes], message: str) -> Case:
    return Case(partial(predicting, name, content), message)


PIXELS = "outside the limit of 1 to 268435456"
DATA = {
    "PNG": file_case("a.png", large_png, PIXELS),
    "JPEG": file_case(
        "a.jpg", partial(with_size, "JPEG", b"\0\x15\0\x15", b"\x75\x30" * 2), PIXELS
    ),
    "BMP": file_case(
        "a.bmp", partial(with_size, "BMP", b"\x15\0\0\0" * 2, b"\x30\x75\0\0" * 2), PIXELS
    ),
    "TIFF": file_case("a.tif", partial(tiff, 30000), PIXELS),
    "TIFF's side": file_case("a.tif", partial(tiff, 1 << 21), "over the limit of 1048576"),
    "TIFF's tiles": file_case("a.tif", partial(tiff, 16, 32768), "far larger than the image"),
    "TIFF's false size": file_case("a.tif", partial(tiff, 16000), "too short for its"),
    "npy's size": file_case("a.npy", partial(npy, GIB, GIB, GIB), "truncated"),
    "npy's axes": file_case("a.npy", partial(npy, *[1] * 100), "more axes than the limit"),
    "npy's header": file_case("a.npy", partial(npy, *[1] * DEEP), "limit of 1 MiB"),
    "npz's array": Case(deflated_array, "over the limit of 2 GiB"),
    "npz's false size": file_case(
        "a.npz", lambda: archive({"x.npy": npy(1 << 18, 3, 16, 16)}, GIB), "cannot hold"
    ),
    "npz's arrays": file_case(
        "a.npz", lambda: archive({f"{i}.npy": npy(1) for i in range(9000)}), "than the limit of 256"
    ),
    "IDX's bytes": idx_case([3 << 20, 32, 32], 1, "more than 2 GiB"),
    "IDX's pixels": idx_case([1, 40000, 40000], 1, PIXELS),
    "IDX's labels": idx_case([1, 8, 8], 2 * GIB - 1, "over the limit of 100000000"),
}


# Labels, recipes, checkpoints and coded images


def label_case(name: str, text: str, message: str) -> Case:
    def make(folder: Path) -> Command:
        written(folder / "set" / name, text)
        Image.new("RGB", (32, 32)).save(folder / "set/a.png")
        return ["train", "zoo:yolov3-tiny", "--data", folder / "set", "--out", folder / "run"]

    return Case(make, message)


def recipe_case(text: str, message: str) -> Case:
    def make(folder: Path) -> Command:
        recipe = written(folder / "recipe.yaml", f"stages: [calibrate]\n{text}\n")
        inputs = ["--model", CLASSIFIER, "--data", FIXTURES / "data"]
        return ["run", recipe, *inputs, "--out", folder / "run"]

    return Case(make, message)


def aliases(levels: int) -> str:
    """A list that holds nine of the one before, and so on."""
    lists = [f"&a{i + 1} [{f'*a{i},' * 9}]" for i in range(levels)]
    return f"[&a0 x, {', '.join(lists)}]"


def digest(content: bytes) -> int:
    """XXH3, from the library that the program links."""
    function = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    function.restype = ctypes.c_uint64
    return int(function(content, ctypes.c_size_t(len(content))))


def checkpoint_case(index: str, message: str) -> Case:
    def make(folder: Path) -> Command:
        head = f"bitflock checkpoint {digest(index.encode()):016x}\n{index}\n"
        written(folder / "checkpoint/000000001.ckpt", head)
        return ["resume", folder]

    return Case(make, message)


def false_stream_size(folder: Path) -> Command:
    stream = (FIXTURES / "codec/stream.bfc").read_bytes()
    header, payload = stream[:4] + struct.pack("<2H", 16384, 16384) + stream[8:16], stream[20:]
    checksum = struct.pack("<Q", digest(header + payload))[:4]
    file = written(folder / "a.bfc", header + checksum + payload)
    return ["decode", FIXTURES / "codec/model.onnx", file, "--out", folder / "a.png"]


LEVELS = "limit of 64 levels"
PART = {"name": "log", "size": 1 << 60, "digest": ""}
TEXTS = {
    "JSON's nesting": label_case("a.json", '{"images": [], "annotations": ' + "[" * DEEP, LEVELS),
    "XML's nesting": label_case("a.xml", "<annotation>" + "<a>" * 10 * DEEP, LEVELS),
    "data.yaml's length": label_case("data.yaml", "names: [" + "a," * 2 * DEEP, "limit of 1 MiB"),
    "data.yaml's brackets": label_case("data.yaml", "names: " + "[" * DEEP, LEVELS),
    "data.yaml's dashes": label_case("data.yaml", "names:\n" + "- " * DEEP, LEVELS),
    "data.yaml's cycle": label_case("data.yaml", "names: &a [*a]", LEVELS),
    "data.yaml's aliases": label_case(
        "data.yaml", f"names: [&a {'x' * DEEP}{', *a' * 10_000}]", "aliases expand past the limit"
    ),
    "data.yaml's classes": label_case("data.yaml", f"nc: {GIB}", "over the limit of 100000"),
    "recipe's brackets": recipe_case("data.mean: " + "[" * DEEP, LEVELS),
    "recipe's dashes": recipe_case("data.mean:\n" + "- " * DEEP, LEVELS),
    "recipe's cycle": recipe_case("train: &a {<<: *a}", LEVELS),
    "recipe's aliases": recipe_case(
        f"train.freeze: {aliases(12)}", "aliases expand past the limit"
    ),
    "checkpoint's nesting": checkpoint_case('{"format":' + "[" * DEEP + "]" * DEEP + "}", LEVELS),
    "checkpoint's part": checkpoint_case(json.dumps({"format": 1, "parts": [PART]}), "cut short"),
    "coded image's false size": Case(false_stream_size, "does not fit its size"),
}

CASES = MODELS | WEIGHTS | DATA | TEXTS
