#include "bitflock/codec/integer_layer.h"

#include <algorithm>

#include "bitflock/codec/layout.h"
#include "bitflock/codec/tables.h"
#include "bitflock/exec/step.h"
#include "bitflock/graph/builder.h"
#include "bitflock/kernels/exact_product.h"

namespace bitflock {
namespace {

constexpr std::int64_t kLengthMultiple = 32;
constexpr std::int64_t kLongestFilter = 60000;
constexpr std::size_t kPlacesAtOnce = 48;

// value * 2^exponent, with halves rounded up.
std::int64_t scaled(std::int64_t value, int exponent) {
  if (exponent >= 0) return value * (std::int64_t{1} << std::min(exponent, 30));
  const int down = std::min(-exponent, 40);
  return (value + (std::int64_t{1} << (down - 1))) >> down;
}

// Exact, since the factor is a power of two.
std::int32_t whole(float value, double factor) {
  return static_cast<std::int32_t>(
      std::clamp<double>(value * factor, -kLargestFixed, kLargestFixed));
}

}  // namespace

IntegerFilters::IntegerFilters(const at::Tensor& weights, const at::Tensor& bias,
                               std::vector<Pixel> offsets, Rectifier rectifier)
    : offsets_(std::move(offsets)),
      rectifier_(rectifier),
      channels_(weights.size(2)),
      length_((weights[0].numel() + kLengthMultiple - 1) / kLengthMultiple * kLengthMultiple),
      weights_(weights.size(0) * length_) {
  if (bias.numel() != weights.size(0) || length_ > kLongestFilter)
    throw InputError("the codec's hyperprior has weights of the wrong shape");
  const at::Tensor filters = weights.contiguous();
  std::vector<std::int32_t> wide(length_);
  for (std::int64_t filter = 0; filter < filters.size(0); ++filter) {
    int top = 0;
    std::frexp(filters[filter].abs().max().item<float>(), &top);
    const double factor = std::ldexp(1, 24 - top);
    std::ranges::transform(elements<float>(filters[filter]), wide.begin(),
                           [&](float value) { return whole(value, factor); });
    exponents_.push_back(
        top - 24 +
        kernels::normalize(wide, std::span(weights_).subspan(filter * length_, length_)));
    bias_.push_back(whole(bias[filter].item<float>(), 1 << kFractionBits));
  }
}

std::int32_t IntegerFilters::finished(std::int32_t sum, int exponent, std::int64_t filter) const {
  constexpr std::int64_t kSlope = 10486;  // 0.01, with 20 bits after the point
  const std::int64_t value = std::clamp<std::int64_t>(
      scaled(sum, exponent + exponents_[filter]) + bias_[filter], -kLargestFixed, kLargestFixed);
  if (value >= 0 || rectifier_ == Rectifier::none) return static_cast<std::int32_t>(value);
  return rectifier_ == Rectifier::relu ? 0 : static_cast<std::int32_t>(scaled(value * kSlope, -20));
}

FixedMap IntegerFilters::apply(const FixedMap& input, std::span<const Pixel> places) const {
  if (input.channels != channels_)
    throw InputError("the codec's hyperprior has layers that do not fit each other");
  FixedMap output{1, std::ssize(places), count()};
  std::vector<std::int32_t> window(length_);
  std::vector<std::int16_t> rows;
  std::vector<int> exponents;
  for (std::size_t first = 0; first < places.size(); first += kPlacesAtOnce) {
    const std::span<const Pixel> part =
        places.subspan(first, std::min(kPlacesAtOnce, places.size() - first));
    rows.resize(part.size() * length_);
    exponents.clear();
    for (const Pixel& place : part) {
      auto to = window.begin();
      for (const Pixel& offset : offsets_) {
        const Pixel from{place.row + offset.row, place.column + offset.column};
        const bool inside = from.row >= 0 && from.row < input.height && from.column >= 0 &&
                            from.column < input.width;
        to = inside ? std::ranges::copy(input.at(from.row, from.column), to).out
                    : std::fill_n(to, channels_, 0);
      }
      exponents.push_back(
          kernels::normalize(window, std::span(rows).subspan(exponents.size() * length_, length_)));
    }
    std::span<std::int32_t> sums = std::span(output.values).subspan(first * count());
    kernels::exact_product(rows, weights_, length_, sums);
    for (const int exponent : exponents) {
      for (std::int64_t filter = 0; filter < count(); ++filter)
        sums[filter] = finished(sums[filter], exponent, filter);
      sums = sums.subspan(count());
    }
  }
  return output;
}

IntegerLayer::IntegerLayer(const Graph& graph, const std::string& name, bool transposed,
                           Rectifier rectifier)
    : stride_(transposed ? 2 : 1) {
  const at::Tensor& stored = codec_weights(graph, name + ".weight", 4);
  const at::Tensor weights =
      (transposed ? stored.transpose(0, 1) : stored).flatten(2).transpose(1, 2);
  const std::int64_t side = stored.size(3);
  for (std::int64_t phase = 0; phase < stride_ * stride_; ++phase) {
    Ints taps;
    std::vector<Pixel> offsets;
    for (std::int64_t tap = 0; tap < weights.size(1); ++tap) {
      Pixel offset{tap / side - side / 2, tap % side - side / 2};
      if (transposed) offset = {phase / 2 - offset.row, phase % 2 - offset.column};
      if (offset.row % stride_ != 0 || offset.column % stride_ != 0) continue;
      taps.push_back(tap);
      offsets.push_back({offset.row / stride_, offset.column / stride_});
    }
    if (taps.empty())
      throw InputError("the codec's weights '{}.weight' have the wrong shape", name);
    phases_.emplace_back(weights.index_select(1, int_tensor(taps)),
                         codec_weights(graph, name + ".bias", 1), offsets, rectifier);
  }
}

FixedMap IntegerLayer::apply(const FixedMap& input) const {
  FixedMap output{input.height * stride_, input.width * stride_, phases_.front().count()};
  std::vector<Pixel> places;
  for (std::int64_t i = 0; i < input.height * input.width; ++i)
    places.push_back({i / input.width, i % input.width});
  for (std::int64_t phase = 0; phase < std::ssize(phases_); ++phase) {
    const FixedMap results = phases_[phase].apply(input, places);
    for (std::int64_t i = 0; const Pixel& place : places) {
      std::ranges::copy(
          results.at(0, i++),
          output.at(place.row * stride_ + phase / 2, place.column * stride_ + phase % 2).begin());
    }
  }
  return output;
}

}  // namespace bitflock
