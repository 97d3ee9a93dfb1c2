"""The targets' runtimes on one thread, also as they run on a CPU without VNNI."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from running import BUILD

Array = NDArray[Any]
Session = Callable[[Array], list[Array]]


def import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or it reports its use
    import openvino

    return openvino


def onnxruntime_options(threads: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return options


def compile_in_openvino(model: Path | bytes, **more: object) -> Any:
    core = import_openvino().Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, **more}
    return core.compile_model(core.read_model(model), "CPU", options)


def session_of(model: Path, runtime: str = "onnxruntime", threads: int = 1) -> Session:
    if runtime == "openvino":
        request = compile_in_openvino(model, INFERENCE_NUM_THREADS=threads).create_infer_request()
        return lambda images: list(request.infer(images).values())
    session = onnxruntime.InferenceSession(model, onnxruntime_options(threads))
    name = session.get_inputs()[0].name
    return lambda images: list(session.run(None, {name: images}))


def milliseconds(sessions: Mapping[str, Session], image: Array, seconds: float) -> dict[str, float]:
    """Medians. The sessions take turns, and a turn's first run warms the caches."""
    times: dict[str, list[float]] = {name: [] for name in sessions}
    end = time.perf_counter() + seconds
    while min(map(len, times.values())) < 7 or time.perf_counter() < end:
        for name, session in sessions.items():
            session(image)
            start = time.perf_counter()
            session(image)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(own) for name, own in times.items()}


def cpu_kinds() -> dict[str, dict[str, str]]:
    """The kinds of CPU that this machine can be, each with the environment that makes it so."""
    flags = Path("/proc/cpuinfo").read_text().split()
    if "avx512_vnni" not in flags and "avx_vnni" not in flags:
        return {"AVX2": dict(os.environ)}
    if "cpuid_fault" not in flags:
        return {"VNNI": dict(os.environ)}
    source, library = Path(__file__).with_name("without_vnni.cpp"), BUILD / "without_vnni.so"
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    return {"VNNI": dict(os.environ), "AVX2": os.environ | {"LD_PRELOAD": str(library)}}


def cpu_name() -> str:
    lines = [line.split(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    facts = {line[0].strip(): line[1].strip() for line in lines if len(line) > 1}
    return f"{facts['model name']}, family {facts['cpu family']}"
