"""A .tflite file in LiteRT's interpreter, and what it is made of."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


def real(values: NDArray[Any], port: dict[str, Any]) -> NDArray[Any]:
    scale, zero_point = port["quantization"]
    return (values.astype(np.float32) - zero_point) * scale if scale else values


class Tflite:
    def __init__(self, file: Path, threads: int = 1) -> None:
        self.interpreter = Interpreter(str(file), num_threads=threads)
        self.interpreter.allocate_tensors()
        (self.input,) = self.interpreter.get_input_details()
        self.outputs = self.interpreter.get_output_details()
        self.model = schema.ModelT.InitFromPackedBuf(file.read_bytes(), 0)

    def fed(self, image: NDArray[Any]) -> NDArray[Any]:
        """From real values, with their channels first or last."""
        if image.shape != tuple(self.input["shape"]):
            image = image.transpose(0, 2, 3, 1)
        scale, zero_point = self.input["quantization"]
        if scale:
            image = np.clip(np.rint(image / scale) + zero_point, -128, 127)
        return image.astype(self.input["dtype"], "C")

    def __call__(self, image: NDArray[Any]) -> list[NDArray[Any]]:
        self.interpreter.set_tensor(self.input["index"], self.fed(image))
        self.interpreter.invoke()
        return [real(self.interpreter.get_tensor(port["index"]), port) for port in self.outputs]

    def again(self, _: NDArray[Any]) -> list[NDArray[Any]]:
        self.interpreter.invoke()
        return []

    def operators(self, only_float: bool = False) -> list[str]:
        """A float one takes and gives floats, which QUANTIZE and DEQUANTIZE do not."""
        graph, names = self.model.subgraphs[0], []
        for operator in graph.operators:
            code = self.model.operatorCodes[operator.opcodeIndex]
            is_float = all(
                any(graph.tensors[i].type == schema.TensorType.FLOAT32 for i in side)
                for side in (operator.inputs, operator.outputs)
            )
            if is_float or not only_float:
                names.append(NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)])
        return names


def in_tflite_micro(file: Path, images: list[NDArray[Any]]) -> list[NDArray[Any]]:
    from tflite_micro.python.tflite_micro import runtime

    micro, usual, results = runtime.Interpreter.from_file(str(file)), Tflite(file), []
    for image in images:
        micro.set_input(usual.fed(image), 0)
        micro.invoke()
        results.append(real(micro.get_output(0), usual.outputs[0]))
    return results


def off_the_npu(file: Path, chip: str) -> int:
    """How many operators Vela leaves to the CPU."""
    words = [sys.executable, "-m", "ethosu.vela", file, "--accelerator-config", chip]
    printed = subprocess.check_output([*map(str, words), "--output-dir", file.parent / "vela"])
    return int(re.findall(rb"CPU operators = (\d+)", printed)[0])
