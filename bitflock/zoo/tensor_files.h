#pragma once

#include "bitflock/graph/onnx_file.h"

namespace bitflock {

/// What a file says beside its tensors: safetensors' metadata, or a pickle's texts, whole numbers
/// (of a tuple, the first) and classes, named as its tensors are.
using Notes = std::map<std::string, std::string>;
/// The attribute under which a saved module's class is noted.
inline constexpr std::string_view kClassNote = "__class__";

/// The floating-point tensors, as float32, of a safetensors file or of what `torch.save` wrote. The
/// keys of nested dicts and modules are joined by dots. An InputError gives only the reason.
NamedTensors parse_tensor_file(std::string_view bytes, Notes* notes = nullptr);

}  // namespace bitflock
