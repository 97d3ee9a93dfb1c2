#include "bitflock/exec/fused/layout.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>

#include "bitflock/kernels/nonlinear.h"

namespace bitflock {

bool has_rows(const Value& value) {
  const at::Tensor& data = value.data();
  return data.defined() && data.is_cpu() && data.dim() > 0 && data.numel() > 0 &&
         (value.is_carried() || data.dtype() == at::kFloat || data.dtype() == at::kBFloat16);
}

Layout::Layout(at::IntArrayRef sizes, std::int64_t inner_axis)
    : sizes_(sizes.vec()), inner_(inner_axis), channels_(sizes.empty() ? 1 : sizes[inner_axis]) {
  for (std::int64_t axis = 0; axis < std::ssize(sizes); ++axis)
    rows_ *= axis == inner_ ? 1 : sizes[axis];
}

Layout Layout::of(const at::Tensor& tensor) {
  if (tensor.dim() == 4 && tensor.stride(1) == 1 && tensor.size(1) > 1) return {tensor.sizes(), 1};
  for (std::int64_t axis = tensor.dim() - 1; axis >= 0; --axis) {
    if (tensor.stride(axis) == 1 && tensor.size(axis) > 1) return {tensor.sizes(), axis};
  }
  return {tensor.sizes(), tensor.dim() == 4 ? 1 : tensor.dim() - 1};
}

std::int64_t Layout::block_rows() const {
  constexpr std::int64_t kBlockValues = 2048;
  return std::max<std::int64_t>(
      1, std::min(rows_, kBlockValues / std::max<std::int64_t>(channels_, 1)));
}

at::Tensor Layout::empty(at::ScalarType type) const {
  Ints strides(sizes_.size(), 1);
  std::int64_t step = channels_;
  for (std::int64_t axis = std::ssize(sizes_) - 1; axis >= 0; --axis) {
    if (axis != inner_) strides[axis] = std::exchange(step, step * sizes_[axis]);
  }
  return at::empty_strided(sizes_, strides, type);
}

at::Tensor Layout::dense(const at::Tensor& tensor) const {
  if (step_of(tensor) == channels_) return tensor;
  at::Tensor copy = empty(tensor.scalar_type());
  copy_rows(tensor, copy, inner_);
  return copy;
}

std::optional<std::int64_t> Layout::step_of(const at::Tensor& tensor) const {
  TORCH_INTERNAL_ASSERT(tensor.sizes() == sizes_);
  if (channels_ > 1 && tensor.stride(inner_) != 1) return std::nullopt;
  std::int64_t step = channels_;
  std::int64_t rows = 1;
  for (std::int64_t axis = std::ssize(sizes_) - 1; axis >= 0; --axis) {
    if (axis == inner_ || sizes_[axis] == 1) continue;
    if (rows == 1) step = tensor.stride(axis);
    if (tensor.stride(axis) != rows * step) return std::nullopt;
    rows *= sizes_[axis];
  }
  return step;
}

HeldRows::HeldRows(const Layout& layout, const at::Tensor& tensor, float zero, float unit)
    : Rows{nullptr, Format::bytes, layout.channels(), 0, zero, unit},
      held_(layout.step_of(tensor) ? tensor.detach() : layout.dense(tensor)) {
  data = held_.data_ptr();
  step = layout.step_of(held_).value_or(0);
  if (held_.dtype() == at::kByte) return;
  TORCH_CHECK(held_.dtype() == at::kFloat || held_.dtype() == at::kBFloat16,
              "its input is not float32");
  format = held_.dtype() == at::kFloat ? Format::float32 : Format::bfloat16;
}

HeldRows::HeldRows(const Layout& layout, const Value& value)
    : HeldRows(layout, value.data(), static_cast<float>(value.zero_point), value.scale) {}

Block::Block(const Layout& layout)
    : rows_(layout.block_rows()),
      channels_(layout.channels()),
      values_(kernels::allocate<float>(rows_ * channels_ + kernels::kBlockMargin)) {
  std::fill_n(data(), rows_ * channels_ + kernels::kBlockMargin, 0.0F);
}

std::span<float> Block::read(const kernels::Rows& from, std::int64_t first, std::int64_t count) {
  kernels::read_rows(from, first, count, data(), channels_);
  return rows(count);
}

void Block::repeat(const kernels::Rows& from, std::int64_t row) {
  read(from, row, 1);
  for (std::int64_t done = 1; done < rows_; done *= 2)
    std::copy_n(data(), std::min(done, rows_ - done) * channels_, data() + done * channels_);
}

void Block::take_sums(float* to) {
  for (std::int64_t left = rows_; left > 1; left -= left / 2)
    kernels::add_to(rows(left / 2), data() + (left - left / 2) * channels_);
  std::copy_n(data(), channels_, to);
  std::ranges::fill(rows(rows_), 0.0F);
}

at::Tensor Block::take_sums() {
  at::Tensor sums = at::empty({channels_}, at::kFloat);
  take_sums(elements<float>(sums).data());
  return sums;
}

void copy_rows(const at::Tensor& from, const at::Tensor& to, std::int64_t inner_axis) {
  const Layout layout(from.sizes(), inner_axis);
  const std::optional<std::int64_t> from_step = layout.step_of(from);
  const std::optional<std::int64_t> to_step = layout.step_of(to);
  if (!from_step || !to_step) {
    to.copy_(from.detach());
    return;
  }
  const auto size = static_cast<std::int64_t>(from.itemsize());
  const std::int64_t bytes = layout.channels() * size;
  const auto* source = static_cast<const std::byte*>(from.const_data_ptr());
  auto* target = static_cast<std::byte*>(to.data_ptr());
  for (std::int64_t row = 0; row < layout.rows(); ++row)
    std::memcpy(target + row * *to_step * size, source + row * *from_step * size, bytes);
}

HeldRows row_of(const at::Tensor& vector) { return {Layout(vector.sizes(), 0), vector}; }

at::Tensor dense_values(const Value& value, const Layout& layout, at::ScalarType type) {
  if (value.data().dtype() == type && layout.step_of(value.data()) == layout.channels())
    return value.data().detach();
  at::Tensor values = layout.empty(type);
  const HeldRows from(layout, value);
  if (type == at::kFloat) {
    kernels::read_rows(from, 0, layout.rows(), elements<float>(values).data(), layout.channels());
    return values;
  }
  const HeldRows to(layout, values);
  Block block(layout);
  layout.for_blocks(0, layout.rows(), [&](std::int64_t first, std::int64_t count) {
    kernels::write_rows(block.read(from, first, count), to, first);
  });
  return values;
}

}  // namespace bitflock
