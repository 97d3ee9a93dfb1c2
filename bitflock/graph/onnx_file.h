#pragma once

#include "bitflock/base/files.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// The bytes of a model file, with any external data moved inside.
std::string read_onnx_bytes(const fs::path& path);

/// The graph as the file has it, at the file's opset. Errors call the model `source`.
Graph parse_onnx(const std::string& bytes, const std::string& source);

/// Equal graphs give equal bytes. The graph must be frozen.
std::string serialize_onnx(const Graph& graph);

/// The same with our own operators left in, for checkpoints. `parse_onnx` reads it.
std::string serialize_working_graph(const Graph& graph);

using NamedTensors = std::map<std::string, at::Tensor>;

/// As the initializers of an ONNX GraphProto, so the bytes do not depend on their strides.
std::string serialize_tensors(const NamedTensors& tensors);
NamedTensors parse_tensors(const std::string& bytes);

/// The element type with this number in ONNX's TensorProto.
at::ScalarType scalar_type_from_onnx(std::int64_t onnx_type);
int onnx_type_of(at::ScalarType type);

}  // namespace bitflock
