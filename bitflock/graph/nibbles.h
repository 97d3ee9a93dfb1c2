#pragma once

// Tensors of 4-bit integers. In memory each takes a byte, and LibTorch cannot compute on them.

#include "bitflock/graph/graph.h"

namespace bitflock {

inline constexpr at::ScalarType kInt4 = at::ScalarType::Int4;
inline constexpr at::ScalarType kUInt4 = at::ScalarType::UInt4;

inline bool is_four_bit(at::ScalarType type) { return type == kInt4 || type == kUInt4; }

/// The same numbers as int8 or uint8. Any other tensor stays as it is.
at::Tensor computable(const at::Tensor& tensor);
/// Like `tensor.to(type)`, from and to 4 bits too.
at::Tensor converted(const at::Tensor& tensor, at::ScalarType type);

/// Two to a byte, the first in its low half.
std::string pack_nibbles(const at::Tensor& tensor);
at::Tensor unpack_nibbles(std::string_view pairs, const Ints& sizes, at::ScalarType type);

}  // namespace bitflock
