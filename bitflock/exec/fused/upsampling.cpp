// A Resize that repeats pixels. Its ending comes first, where there are fewer of them.

#include <cstring>

#include "bitflock/exec/fused/ended_step.h"
#include "bitflock/exec/ops/resampling.h"

namespace bitflock {
namespace {

at::Tensor repeated(const at::Tensor& image, const Ints& repeats, const Layout& large) {
  const at::Tensor small = channels_last(image.detach());
  at::Tensor result = large.empty(small.scalar_type());
  const std::size_t pixel = small.size(1) * small.itemsize();
  const std::size_t line = large.sizes()[3] * pixel;
  const auto* from = static_cast<const std::byte*>(small.const_data_ptr());
  auto* to = static_cast<std::byte*>(result.data_ptr());
  for (std::int64_t row = 0; row < small.size(0) * small.size(2); ++row) {
    for (std::int64_t x = 0; x < small.size(3); ++x, from += pixel) {
      for (std::int64_t i = 0; i < repeats[1]; ++i, to += pixel) std::memcpy(to, from, pixel);
    }
    for (std::int64_t i = 1; i < repeats[0]; ++i, to += line) std::memcpy(to, to - line, line);
  }
  return result;
}

at::Tensor gathered(const at::Tensor& gradient, const Ints& repeats, const Layout& small) {
  const HeldRows from(Layout(gradient.sizes(), 1), gradient);
  at::Tensor result = small.empty(gradient.scalar_type());
  const HeldRows to(small, result);
  const std::int64_t width = small.sizes()[3];
  std::vector<float> sums(width * small.channels());
  std::vector<float> line(sums.size());
  for (std::int64_t row = 0; row < small.rows() / width; ++row) {
    std::ranges::fill(sums, 0.0F);
    for (std::int64_t i = 0; i < repeats[0] * repeats[1]; ++i) {
      kernels::Rows own = from;
      own.step *= repeats[1];
      own.data =
          static_cast<std::byte*>(from.data) + i % repeats[1] * from.step * gradient.itemsize();
      kernels::read_rows(own, (row * repeats[0] + i / repeats[1]) * width, width, line.data(),
                         small.channels());
      kernels::add_to(sums, line.data());
    }
    kernels::write_rows(sums, to, row * width);
  }
  return result;
}

std::optional<Value> upsample(const Node& node, Inputs inputs, const Ending& ending,
                              const at::Tensor& scale) {
  if (!has_rows(inputs[0])) return std::nullopt;
  Tensors given;
  for (const Value& input : inputs) given.push_back(input.tensor);
  const Ints repeats = repeats_of({node, given});
  if (repeats.empty()) return std::nullopt;
  Value value = finished(ending, inputs[0], scale);
  const Layout small(value.tensor.sizes(), 1);
  const Ints& sizes = small.sizes();
  const Layout large({sizes[0], sizes[1], sizes[2] * repeats[0], sizes[3] * repeats[1]}, 1);
  at::Tensor result = repeated(value.data(), repeats, large);
  if (value.is_carried())
    (value.codes.defined() ? value.codes : value.values) =
        std::exchange(result, carrier(large.sizes(), value.tensor.scalar_type()));
  value.tensor = with_backward(result, {value.tensor}, [=](const at::Tensor& gradient, Wanted) {
    return Tensors{gathered(gradient, repeats, small)};
  });
  return value;
}

}  // namespace

std::unique_ptr<const Step> fuse_upsampling(const Node& node, Matcher& matcher) {
  return ended_step(node, matcher, upsample);
}

}  // namespace bitflock
