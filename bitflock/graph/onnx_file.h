#pragma once

#include <cstdint>
#include <string>

#include "bitflock/base/files.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// The bytes of a model file, with any external data moved inside.
std::string read_onnx_bytes(const fs::path& path);

/// The graph as the file has it, at the file's opset. Errors call the model `source`.
Graph parse_onnx(const std::string& bytes, const std::string& source);

/// Equal graphs give equal bytes. The graph must be frozen.
std::string serialize_onnx(const Graph& graph);

/// The element type with this number in ONNX's TensorProto.
at::ScalarType scalar_type_from_onnx(std::int64_t onnx_type);
int onnx_type_of(at::ScalarType type);

}  // namespace bitflock
