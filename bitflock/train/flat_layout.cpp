#include "bitflock/train/flat_layout.h"

#include <ATen/ops/empty.h>

namespace bitflock {
namespace {

// Each view starts on 64 bytes, as a fresh tensor does: alignment changes some kernels' bits.
std::int64_t aligned(std::int64_t count) { return (count + 15) / 16 * 16; }

}  // namespace

FlatLayout::FlatLayout(const Tensors& examples) {
  for (const at::Tensor& example : examples) {
    entries_.push_back({example.sizes().vec(), example.strides().vec(), size_, example.numel()});
    size_ += aligned(example.numel());
  }
}

at::Tensor FlatLayout::pack(const Tensors& tensors) const {
  at::Tensor flat = at::empty({size_}, tensors.front().options().dtype(at::kFloat));
  const Tensors views = unpack(flat);
  for (std::size_t i = 0; i < views.size(); ++i) {
    views[i].copy_(tensors[i]);
    const Entry& entry = entries_[i];
    const std::int64_t gap = aligned(entry.count) - entry.count;
    if (gap > 0) flat.narrow(0, entry.offset + entry.count, gap).zero_();
  }
  return flat;
}

Tensors FlatLayout::unpack(const at::Tensor& flat) const {
  Tensors views;
  for (const Entry& entry : entries_)
    views.push_back(flat.as_strided(entry.sizes, entry.strides, entry.offset));
  return views;
}

}  // namespace bitflock
