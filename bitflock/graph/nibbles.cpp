#include "bitflock/graph/nibbles.h"

#include <ATen/ops/empty.h>

namespace bitflock {
namespace {

at::ScalarType byte_type(at::ScalarType four_bit) {
  return four_bit == kInt4 ? at::kChar : at::kByte;
}

}  // namespace

at::Tensor computable(const at::Tensor& tensor) {
  return tensor.defined() && is_four_bit(tensor.scalar_type())
             ? tensor.view(byte_type(tensor.scalar_type()))
             : tensor;
}

at::Tensor converted(const at::Tensor& tensor, at::ScalarType type) {
  const at::Tensor plain = computable(tensor);
  return is_four_bit(type) ? plain.to(byte_type(type)).contiguous().view(type) : plain.to(type);
}

std::string pack_nibbles(const at::Tensor& tensor) {
  const auto* bytes = static_cast<const std::uint8_t*>(tensor.const_data_ptr());
  std::string pairs((tensor.numel() + 1) / 2, '\0');
  for (std::int64_t i = 0; i < tensor.numel(); ++i)
    pairs[i / 2] = static_cast<char>(pairs[i / 2] | (bytes[i] & 0xf) << (i % 2 * 4));
  return pairs;
}

at::Tensor unpack_nibbles(std::string_view pairs, const Ints& sizes, at::ScalarType type) {
  const at::Tensor bytes = at::empty(sizes, at::kChar);
  auto* values = bytes.data_ptr<std::int8_t>();
  for (std::int64_t i = 0; i < bytes.numel(); ++i) {
    const int nibble = pairs[i / 2] >> (i % 2 * 4) & 0xf;
    values[i] = static_cast<std::int8_t>(type == kInt4 && nibble > 7 ? nibble - 16 : nibble);
  }
  return bytes.view(type);
}

}  // namespace bitflock
