"""Sound inputs for each target in fuzz/, from which the fuzzer starts."""

import gzip
import io
import json
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from PIL import Image

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures/format-1"
BETWEEN_FILES = b"\n=====\n"
CFG = """[net]\nwidth=32\nheight=32\nchannels=1\n
[convolutional]\nbatch_normalize=1\nfilters=2\nsize=3\nstride=2\npad=1\nactivation=leaky
[conv]\nfilters=2\nsize=3\ngroups=2\ndilation=2\npadding=1\nactivation=swish # a comment
[shortcut]\nfrom=-2\nactivation=relu6\n[avgpool]\n[scale_channels]\nfrom=-2\n[dropout]
[maxpool]\nsize=2\nstride=2\n[conv]\nfilters=6\nactivation=logistic
[yolo]\nmask=1\nanchors=4,4,8,8\nclasses=1\nnew_coords=1\nscale_x_y=2
[route]\nlayers=-3\ngroups=2\ngroup_id=1\n[upsample]\nstride=2\n[route]\nlayers=-1,0
[conv]\nfilters=6\nactivation=mish\n[yolo]\nanchors=4,4\nclasses=1\n"""
CFG_WEIGHTS = 26 + 20 + 18 + 24


def saved(save: Callable[[io.BytesIO], object]) -> bytes:
    save(file := io.BytesIO())
    return file.getvalue()


def idx() -> Iterator[bytes]:
    for sizes in ([5], [2, 3, 4]):
        plain = struct.pack(f">HBB{len(sizes)}I", 0, 8, len(sizes), *sizes) + bytes(range(24))
        yield from (plain, gzip.compress(plain, mtime=0), gzip.compress(plain, 0, mtime=0))


def npy() -> Iterator[bytes]:
    values = np.arange(24).reshape(2, 3, 4)
    arrays = [values.astype(kind) for kind in ("<f4", ">i2", "|u1", "|b1", "<f2")]
    for array in (*arrays, np.asfortranarray(values), np.array(1.5)):
        np.save(file := io.BytesIO(), array)
        yield file.getvalue()
    yield saved(lambda file: np.savez(file, x=arrays[0], labels=np.arange(2)))
    yield saved(lambda file: np.savez_compressed(file, x=arrays[1], names=np.array(["a"])))


def bitstream() -> Iterator[bytes]:
    payload = (FIXTURES / "codec/stream.bfc").read_bytes()[20:]
    table = [-2, 1, 1 << 19, 1 << 18, 1 << 18]
    tables = {"format": 1, "medians": [0, 9, -9, 4096], "channels": [table] * 4}
    text = json.dumps(tables | {"bounds": [500], "scales": [table] * 2}).encode()
    for kind in range(4):
        stream = b"BFC\1" + struct.pack("<HHQI", 20, 70, kind, 0) + payload
        yield from (stream, stream + BETWEEN_FILES + text)


def darknet() -> Iterator[bytes]:
    weights = struct.pack("<3iq", 0, 2, 0, 0) + np.ones(CFG_WEIGHTS, np.float32).tobytes()
    yield CFG.encode()
    yield BETWEEN_FILES.join([CFG.encode(), b"cat\r\n", weights])


def graph_with_rarer_parts() -> bytes:
    def port(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 2])

    body = helper.make_graph([helper.make_node("Relu", ["x"], ["r"])], "body", [], [port("r")])
    node = helper.make_node("If", ["x"], ["y"], then_branch=body, a=[0.5], b=["c"], d=0.5)
    tensors = [
        helper.make_tensor("bitflock.codebook/codewords/w", TensorProto.FLOAT16, [1, 2], [1, 2]),
        helper.make_tensor("bitflock.codebook/indices/w", TensorProto.INT32, [2], [0, 0]),
        helper.make_tensor("bitflock.codebook/axis/w", TensorProto.INT64, [], [0]),
        helper.make_tensor("w", TensorProto.INT4, [3], [1, -2, 3]),
    ]
    model = helper.make_model(helper.make_graph([node], "g", [port("x")], [port("y")], tensors))
    helper.set_model_props(model, {"bitflock.classes": '["a"]'})
    return bytes(model.SerializeToString())


def checkpoint() -> Iterator[bytes]:
    yield graph_with_rarer_parts()
    for file in sorted((FIXTURES / "stopped/checkpoint").iterdir()):
        head, index, parts = file.read_bytes().split(b"\n", 2)
        # The targets' checksums are all zero.
        yield re.sub(rb"[0-9a-f]{16}", b"0" * 16, head + b"\n" + index) + b"\n" + parts
        for part in json.loads(index)["parts"]:
            yield parts[: part["size"]]
            parts = parts[part["size"] :]


def labels() -> Iterator[bytes]:
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>5</ymax></bndbox>"
    size = "<filename>a.png</filename><size><width>8</width><height>6</height></size>"
    annotation = {"image_id": 1, "category_id": 3, "bbox": [1, 1, 3, 4], "iscrowd": 0}
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": 8, "height": 6}],
        "annotations": [annotation | {"segmentation": [[1, 2]]}],
        "categories": [{"id": 0, "name": "all"}, {"id": 3, "name": "cat", "supercategory": "all"}],
    }
    feature = {"bounds_imcoords": "1,1,4,5", "image_id": "a.png", "type_id": 11}
    # In the order of the files in fuzz/labels.cpp.
    files = [
        ["0 0.5 0.5 0.2 0.2\r\n# a\n2 .1 .1 .9 .1 .5 .9\n1,.5,.5,1,1,0.9"],
        [f"<annotation>{size}<!-- a --><object><name>cat</name>{box}</object></annotation>"],
        [json.dumps(coco)],
        [json.dumps({"features": [{"properties": feature, "geometry": {}}]})],
        ["cat\ndog\n"],
        [
            "path: .\ntrain: [a.png]\nval: .\nnc: 2\nnames: [&a cat, *a]\nkpt_shape: [1, 2]\n",
            "names:\n  0: cat\n  1: dog\ntest: a.txt\n",
        ],
        ["a.png\na 1\nb\n"],
        ["name,r,g,b\nsky,1,2,3\n", "road (128, 64, 128)\n", "sky\n#ff8000\n"],
    ]
    for number, texts in enumerate(files):
        for text in texts:
            yield from (bytes([number]) + text.encode(code) for code in ("utf-8", "utf-16"))


def weights() -> Iterator[bytes]:
    import torch

    header = json.dumps({"w": {"dtype": "F16", "shape": [2, 2], "data_offsets": [0, 8]}}).encode()
    yield struct.pack("<Q", len(header)) + header + bytes(8)
    state = {"state_dict": torch.nn.BatchNorm1d(2).state_dict(), "model": torch.nn.Linear(2, 2)}
    for archive, protocol in ((True, 2), (False, 2), (False, 5)):
        options = {"_use_new_zipfile_serialization": archive, "pickle_protocol": protocol}
        torch.save(state, file := io.BytesIO(), **options)
        yield file.getvalue()


def image() -> Iterator[bytes]:
    picture = Image.linear_gradient("L").resize((5, 3))
    exif = Image.Exif()
    exif[0x112] = 6
    turned: list[tuple[str, str, dict[str, Any]]] = [
        (kind, "RGB", {"exif": exif}) for kind in ("JPEG", "PNG", "WEBP")
    ]
    for kind, mode, options in turned + [("BMP", mode, {}) for mode in ("1", "P", "RGB", "RGBA")]:
        picture.convert(mode).save(file := io.BytesIO(), kind, **options)
        yield file.getvalue()
    # Pillow writes no run lengths and no masks.
    runs = bytes([2, 1, 0, 3, 0, 1, 0, 0, 0, 0, 0, 2, 1, 0, 0, 1])
    for bits, compression in ((8, 1), (4, 2), (16, 3)):
        table = struct.pack("<3I", 0xF800, 0x7E0, 0x1F)
        facts = struct.pack("<3i2H6I", 40, 5, 2, 1, bits, compression, 0, 0, 0, 3, 0)
        yield b"BM" + struct.pack("<3I", 0, 0, 66) + facts + table + 2 * runs


SEEDS = {
    make.__name__: make
    for make in (idx, npy, bitstream, darknet, checkpoint, labels, weights, image)
}
