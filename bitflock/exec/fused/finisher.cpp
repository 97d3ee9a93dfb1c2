#include "bitflock/exec/fused/finisher.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

namespace bitflock {
namespace {

// One pass, for the commonest ending.
std::pair<Passed, float> pass_quantizer(const Trail& trail, const at::Tensor& gradient,
                                        bool sum_channels) {
  const Passed passed{trail.layout.empty(gradient.scalar_type()),
                      sum_channels ? at::zeros({trail.layout.channels()}) : at::Tensor()};
  const auto in = [&]<class Real>(Real /*type*/) {
    return kernels::quantize_backward(
        elements<const Real>(gradient), elements<std::int8_t>(trail.traces), trail.at_clips,
        elements<Real>(passed.gradient), elements<float>(passed.channel_sums));
  };
  return {passed, gradient.dtype() == at::kFloat ? in(float{}) : in(kernels::Bfloat16{})};
}

// A block's traces or slopes: where they lie, or looked up into `room`.
std::uint8_t* kept_bytes(const Trail::Tables* tables, std::int64_t first, std::size_t count,
                         std::uint8_t* room, const at::Tensor& kept,
                         kernels::ByteTable Trail::Tables::* table) {
  std::uint8_t* own = elements<std::uint8_t>(kept).data() + first;
  if (tables == nullptr) return own;
  kernels::look_up(tables->*table, {own, count}, room);
  return room;
}

}  // namespace

at::Tensor carrier(at::IntArrayRef sizes, at::ScalarType gradient_type) {
  return at::empty_strided(sizes, Ints(sizes.size(), 0), gradient_type);
}

at::ScalarType real_type_of(const Value& value) {
  return value.data().dtype() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
}

std::pair<Passed, float> Trail::pass(const at::Tensor& gradient, bool sum_channels) const {
  const bool changes = traces.defined() || slopes.defined();
  if (!changes && !sum_channels) return {{gradient}, 0};
  const std::int64_t channels = layout.channels();
  if (traces.defined() && !slopes.defined() && layout.step_of(gradient) == channels)
    return pass_quantizer(*this, gradient, sum_channels);

  Passed passed{changes ? layout.empty(gradient.scalar_type()) : gradient};
  const HeldRows from(layout, gradient);
  const HeldRows to = changes ? HeldRows(layout, passed.gradient) : from;
  const HeldRows kept = slopes.defined() ? HeldRows(layout, slopes, slope_zero, slope_unit) : from;
  Block block(layout);
  Block factors(layout);
  Block sums(layout);
  std::vector<std::uint8_t> found(tables ? layout.block_rows() * channels : 0);
  double for_scale = 0;
  layout.for_blocks(0, layout.rows(), [&](std::int64_t first, std::int64_t count) {
    const std::span<float> values = block.read(from, first, count);
    const auto bytes_of =
        std::bind_front(kept_bytes, tables.get(), first * channels, values.size(), found.data());
    if (traces.defined()) {
      const auto* own = reinterpret_cast<const std::int8_t*>(bytes_of(traces, &Tables::traces));
      for_scale += kernels::quantize_backward(values, {own, values.size()}, at_clips, values, {});
    }
    if (slopes.defined()) {
      kernels::Rows own = kept;
      if (tables) own.data = bytes_of(slopes, &Tables::slopes);
      kernels::multiply_by(values, factors.read(own, tables ? 0 : first, count).data());
    }
    if (sum_channels) kernels::add_to(sums.rows(count), values.data());
    if (changes) kernels::write_rows(values, to, first);
  });
  if (sum_channels) passed.channel_sums = sums.take_sums();
  return {passed, static_cast<float>(for_scale)};
}

Finisher::Finisher(const Ending& ending, const at::Tensor& scale, const Layout& layout,
                   Tensors inputs, at::ScalarType type)
    : activation_(ending.activation), inputs_(std::move(inputs)), trail_{layout} {
  using Kind = kernels::Activation::Kind;
  inputs_.push_back(scale);
  const bool is_traced = needs_gradient(inputs_);
  // Boxes are decoded from probabilities.
  if (activation_.kind == Kind::sigmoid) type = at::kFloat;
  gradient_type_ = ending.narrow_gradients.value_or(type);
  result_ = layout.empty(ending.encoding ? at::kByte : type);
  if (ending.encoding) {
    scale_ = scale.item<float>();
    range_ = ending.encoding->limits().range_at(scale_);
    gradient_type_ = ending.encoding->gradient_type;
    trail_.at_clips = ending.encoding->limits().slopes_at(scale_);
    if (is_traced) trail_.traces = layout.empty(at::kChar);
  } else {
    reals_.emplace(layout, result_);
  }
  if (!is_traced || !ending.activates()) return;
  const bool in_bytes =
      activation_.kind == Kind::clip || (activation_.is_gated() && ending.narrow_gradients);
  trail_.slopes = layout.empty(in_bytes ? at::kByte : gradient_type_);
  if (activation_.is_gated()) {
    trail_.slope_zero = 64;
    trail_.slope_unit = 1.0F / 120;
  }
  slopes_.emplace(layout, trail_.slopes, trail_.slope_zero, trail_.slope_unit);
  slope_block_.emplace(layout);
}

void Finisher::begin_with(const at::Tensor& terms, const at::Tensor& factors) {
  terms_.emplace(trail_.layout).repeat(row_of(terms), 0);
  if (factors.defined()) factors_.emplace(trail_.layout).repeat(row_of(factors), 0);
}

void Finisher::take(std::int64_t first_row, std::span<float> values) {
  const std::int64_t channels = trail_.layout.channels();
  const auto take_block = [&](std::int64_t first, std::int64_t count) {
    const std::span<float> own = values.subspan((first - first_row) * channels, count * channels);
    if (terms_ && factors_) {
      kernels::add_then_multiply(own, terms_->data(), factors_->data());
    } else if (terms_) {
      kernels::add_to(own, terms_->data());
    }
    kernels::activate(activation_, own, slope_block_ ? slope_block_->data() : nullptr);
    if (slope_block_ && slopes_) kernels::write_rows(slope_block_->rows(count), *slopes_, first);
    if (reals_) {
      kernels::write_rows(own, *reals_, first);
    } else {
      kernels::quantize(own, scale_, range_, output(first));
    }
  };
  trail_.layout.for_blocks(first_row, std::ssize(values) / channels, take_block);
}

kernels::CodeOutput Finisher::output(std::int64_t first_row) const {
  const std::int64_t at = first_row * trail_.layout.channels();
  return {elements<std::uint8_t>(result_).subspan(at),
          elements<std::int8_t>(trail_.traces).subspan(trail_.traces.defined() ? at : 0)};
}

Value Finisher::finish(StepBackward backward, bool sum_channels) const {
  const at::Tensor& scale = inputs_.back();
  const auto whole_backward = [backward = std::move(backward), sum_channels, trail = trail_,
                               scale_sizes = scale.defined() ? scale.sizes().vec() : Ints{}](
                                  const at::Tensor& gradient, Wanted wanted) {
    const auto [passed, for_scale] = trail.pass(gradient, sum_channels);
    Tensors gradients = backward(passed, wanted);
    gradients.resize(wanted.size());
    if (wanted.back()) gradients.back() = at::full(scale_sizes, for_scale, at::kFloat);
    return gradients;
  };
  if (reals_ && (result_.dtype() == gradient_type_ || !needs_gradient(inputs_)))
    return {with_backward(result_.detach(), inputs_, whole_backward)};
  Value value{with_backward(carrier(result_.sizes(), gradient_type_), inputs_, whole_backward)};
  (reals_ ? value.values : value.codes) = result_;
  value.scale = scale_;
  value.zero_point = static_cast<int>(range_.offset);
  return value;
}

Value finished(const Ending& ending, const Value& input, const at::Tensor& scale) {
  if (!ending.activates() && !ending.encoding) return input;
  if (!ending.encoding && !has_rows(input)) return {ending.spelled(input.real())};
  const Layout layout = Layout::of(input.data());
  TORCH_CHECK(input.is_carried() || input.tensor.dtype() == real_type_of(input),
              "only float32 tensors can be quantized");
  Finisher finisher(ending, scale, layout, {input.tensor}, real_type_of(input));
  const HeldRows rows(layout, input);
  Block block(layout);
  layout.for_blocks(0, layout.channels() > 0 ? layout.rows() : 0,
                    [&](std::int64_t first, std::int64_t count) {
                      finisher.take(first, block.read(rows, first, count));
                    });
  return finisher.finish([](const Passed& passed, Wanted) { return Tensors{passed.gradient}; });
}

}  // namespace bitflock
