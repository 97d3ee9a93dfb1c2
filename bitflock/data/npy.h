#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace bitflock {

/// What a NumPy .npy file says about its array. Errors give the cause, but not the file.
struct NpyHeader {
  static constexpr std::size_t kStartSize = 12;

  std::vector<std::int64_t> sizes;
  at::ScalarType type = at::kFloat;
  std::uint64_t offset = 0;  // of the values
  bool column_major = false;
  bool big_endian = false;

  /// The header's size, from the file's first kStartSize bytes.
  static std::size_t size_from(std::string_view start);
  static NpyHeader parse(std::string_view text, std::uint64_t file_size);

  [[nodiscard]] std::uint64_t bytes() const;
  [[nodiscard]] at::Tensor tensor_of(std::string_view values) const;
};

std::string serialize_npy(const at::Tensor& tensor);

}  // namespace bitflock
