#pragma once

#include <string_view>

#include "bitflock/graph/onnx_file.h"

namespace bitflock {

/// The floating-point tensors, as float32, of a safetensors file or of what `torch.save` wrote. The
/// keys of nested dicts and modules are joined by dots. An InputError gives only the reason.
NamedTensors parse_tensor_file(std::string_view bytes);

}  // namespace bitflock
