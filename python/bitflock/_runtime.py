"""Runs a model in ONNX Runtime for `bitflock eval`. outside_runtime.h has the other side."""

import io
import json
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnxruntime

VARIABLE = "BITFLOCK_OUTSIDE_RUNTIME"
LENGTH = struct.Struct("=Q")
ONLY_ERRORS = 3


def receive(pipe: BinaryIO) -> bytes:
    """Empty once the program has ended."""
    start = pipe.read(LENGTH.size)
    return pipe.read(LENGTH.unpack(start)[0]) if start else b""


def send(pipe: BinaryIO, array: Any) -> None:
    content = io.BytesIO()
    np.save(content, array)
    pipe.write(LENGTH.pack(content.tell()) + content.getvalue())
    pipe.flush()


def open_session(file: Path, wanted: list[str]) -> Any:
    """Scores take the tensors in front of a tail such as NMS, which need not be outputs."""
    model = onnx.load(file)
    inner = [name for name in wanted if all(port.name != name for port in model.graph.output)]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONLY_ERRORS
    source = model.SerializeToString() if inner else file
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def serve(file: Path, requests: BinaryIO, replies: BinaryIO) -> bool:
    """Until the program ends. Returns whether it asked for anything."""
    session = None
    while header := receive(requests):
        names = json.loads(header)
        feeds = {name: np.load(io.BytesIO(receive(requests))) for name in names["inputs"]}
        session = session or open_session(file, names["outputs"])
        for output in session.run(names["outputs"], feeds):
            send(replies, output)
    return session is not None
