#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace bitflock {

/// The array in a NumPy .npy file. Errors call the file `name`.
at::Tensor parse_npy(std::string_view bytes, const std::string& name);

std::string serialize_npy(const at::Tensor& tensor);

}  // namespace bitflock
