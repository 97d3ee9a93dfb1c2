"""A .tflite file in LiteRT's interpreter, and what it is made of."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


class Tflite:
    def __init__(self, file: Path, threads: int = 1) -> None:
        self.interpreter = Interpreter(str(file), num_threads=threads)
        self.interpreter.allocate_tensors()
        (self.input,) = self.interpreter.get_input_details()
        self.outputs = self.interpreter.get_output_details()
        self.model = schema.ModelT.InitFromPackedBuf(file.read_bytes(), 0)

    def __call__(self, image: NDArray[Any]) -> list[NDArray[Any]]:
        """Real values, from one image with its channels first or last."""
        if image.shape != tuple(self.input["shape"]):
            image = image.transpose(0, 2, 3, 1)
        scale, zero_point = self.input["quantization"]
        if scale:
            image = np.clip(np.rint(image / scale) + zero_point, -128, 127)
        self.interpreter.set_tensor(self.input["index"], image.astype(self.input["dtype"], "C"))
        self.interpreter.invoke()
        results = []
        for port in self.outputs:
            values, (scale, zero) = self.interpreter.get_tensor(port["index"]), port["quantization"]
            results.append((values.astype(np.float32) - zero) * scale if scale else values)
        return results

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
