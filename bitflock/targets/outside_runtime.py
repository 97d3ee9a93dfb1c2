"""Runs and times a model in a target's runtime. The program holds this text, and starts it with
the runtime's name. outside_runtime.h describes the messages."""

import io
import json
import os
import platform
import signal
import statistics
import struct
import sys
import time
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

LENGTH = struct.Struct("=Q")
TIMED_SECONDS = 1.5
LEAST_ROUNDS = 5
MOST_SECONDS = 20

Arrays = dict[str, Any]
Session = Callable[[Arrays], list[Any]]


def in_onnxruntime(model: bytes, wanted: list[str], threads: int) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error reaches the user as our own
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        with_outputs(model, wanted), options, providers=["CPUExecutionProvider"]
    )
    return lambda feeds: list(session.run(wanted or None, feeds))


def in_qnn(model: bytes, wanted: list[str], _threads: int) -> Session:
    """On Qualcomm's HTP back end, or its simulator on x86. Nothing may fall back to the CPU."""
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.set_default_logger_severity(4)
    if all(device.ep_name != qnn.EP_NAME for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    # A Snapdragon 8 Gen 3. The default chip has too little memory for a detector with 16 bits.
    chip = {"soc_model": "57"} if platform.machine() == "x86_64" else {}
    options.add_provider_for_devices(
        [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME],
        {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0", **chip},
    )
    session = onnxruntime.InferenceSession(with_outputs(model, wanted), options)
    return lambda feeds: list(session.run(wanted or None, feeds))


def in_openvino(model: bytes, wanted: list[str], threads: int) -> Session:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or it reports its use
    import openvino

    core = openvino.Core()
    # On some CPUs it would compute the float layers in bfloat16.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = core.compile_model(core.read_model(with_outputs(model, wanted)), "CPU", options)

    def run(feeds: Arrays) -> list[Any]:
        results = compiled(feeds)
        return [results[name] for name in wanted]

    return run


def in_litert(model: bytes, wanted: list[str], threads: int) -> Session:
    """It takes and gives the ONNX file's tensors, by the description behind the model."""
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    with zipfile.ZipFile(io.BytesIO(model)) as archive:
        places = json.loads(archive.read("metadata.json"))["bitflock.tensors"]
    if wanted:
        model = with_litert_outputs(model, [places[name]["name"] for name in wanted])
    interpreter = Interpreter(model_content=model, num_threads=threads or os.cpu_count())
    interpreter.allocate_tensors()
    ports = interpreter.get_input_details() + interpreter.get_output_details()
    details = {port["name"]: port for port in ports}

    def run(feeds: Arrays) -> list[Any]:
        for name, values in feeds.items():
            port, values = details[name], values.transpose(places[name]["axes"])
            scale, zero_point = port["quantization"]
            if scale:
                codes = np.iinfo(port["dtype"])
                values = np.clip(np.rint(values / scale) + zero_point, codes.min, codes.max)
            interpreter.set_tensor(port["index"], values.astype(port["dtype"], order="C"))
        interpreter.invoke()
        results = []
        for place in map(places.get, wanted):
            port = details[place["name"]]
            values, (scale, zero_point) = (
                interpreter.get_tensor(port["index"]),
                port["quantization"],
            )
            values = (values.astype(np.float32) - zero_point) * scale if scale else values
            results.append(values.transpose(np.argsort(place["axes"])).copy())
        return results

    return run


def with_litert_outputs(model: bytes, wanted: list[str]) -> bytes:
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    parsed, builder = ModelT.InitFromPackedBuf(model, 0), flatbuffers.Builder()
    graph = parsed.subgraphs[0]
    inner = {i for i, one in enumerate(graph.tensors) if one.name.decode() in wanted}
    if inner <= set(graph.outputs):
        return model
    graph.outputs = sorted(inner.union(graph.outputs))
    builder.Finish(parsed.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def with_outputs(model: bytes, wanted: list[str]) -> bytes:
    """Scores take the tensors in front of post-processing, which need not be outputs."""
    if not wanted:
        return model
    import onnx

    parsed = onnx.load_from_string(model)
    inner = [name for name in wanted if all(port.name != name for port in parsed.graph.output)]
    parsed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    return bytes(parsed.SerializeToString())


# Each with what to install for it.
RUNTIMES = {
    "onnxruntime": (in_onnxruntime, "onnx onnxruntime"),
    "openvino": (in_openvino, "onnx openvino"),
    "litert": (in_litert, "ai-edge-litert"),
    "qnn": (in_qnn, "onnx onnxruntime-qnn"),
}


def milliseconds(sessions: list[Session], feeds: Arrays) -> list[float]:
    """They take turns, so that a busy moment slows them alike. A turn's first run warms up."""
    times: list[list[float]] = [[] for _ in sessions]
    began = time.perf_counter()
    while time.perf_counter() - began < (
        MOST_SECONDS if len(times[0]) < LEAST_ROUNDS else TIMED_SECONDS
    ):
        for session, own in zip(sessions, times, strict=True):
            session(feeds)
            start = time.perf_counter()
            session(feeds)
            own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def receive() -> bytes:
    """Empty once the program has ended."""
    start = sys.stdin.buffer.read(LENGTH.size)
    return sys.stdin.buffer.read(LENGTH.unpack(start)[0]) if start else b""


class Server:
    def __init__(self, runtime: str, model: bytes) -> None:
        self.open, self.model = RUNTIMES[runtime][0], model
        self.session: Session | None = None
        self.example: Arrays = {}

    def answer(self, request: dict[str, Any], files: list[bytes]) -> tuple[Any, list[bytes]]:
        import numpy as np

        if "outputs" not in request:
            sessions = [self.open(model, [], 1) for model in (self.model, *files)]
            return {"milliseconds": milliseconds(sessions, self.example)}, []
        wanted = request["outputs"]
        feeds = dict(zip(request["inputs"], map(np.load, map(io.BytesIO, files)), strict=True))
        if self.session is None:
            self.session = self.open(self.model, wanted, 0)
            self.example = feeds
        results = []
        for output in self.session(feeds):
            content = io.BytesIO()
            np.save(content, output)
            results.append(content.getvalue())
        return {}, results


def serve(runtime: str, replies: BinaryIO) -> None:
    server = Server(runtime, receive())
    while header := receive():
        request = json.loads(header)
        files = [receive() for _ in range(request["files"])]
        try:
            reply, results = server.answer(request, files)
        except ModuleNotFoundError as error:
            reply, results = {"missing": error.name, "packages": RUNTIMES[runtime][1]}, []
        except Exception as error:
            reply, results = {"error": " ".join(str(error).split())}, []
        for message in (json.dumps(reply).encode(), *results):
            replies.write(LENGTH.pack(len(message)) + message)
        replies.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the program ends this one
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # what a runtime prints is no reply
        serve(sys.argv[1], pipe)
