#pragma once

#include "bitflock/exec/autograd.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// Lays float tensors out in one flat tensor, so that a slice's results are summed in one go.
class FlatLayout {
 public:
  /// For tensors with the sizes and strides of these dense ones.
  explicit FlatLayout(const Tensors& examples);

  [[nodiscard]] at::Tensor pack(const Tensors& tensors) const;
  /// Views into `flat`.
  [[nodiscard]] Tensors unpack(const at::Tensor& flat) const;

 private:
  struct Entry {
    Ints sizes;
    Ints strides;
    std::int64_t offset;
    std::int64_t count;
  };
  std::vector<Entry> entries_;
  std::int64_t size_ = 0;
};

}  // namespace bitflock
