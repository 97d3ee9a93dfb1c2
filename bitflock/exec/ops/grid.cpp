// GridSample. On a GPU, LibTorch's own adds up its gradient in no fixed order, but gather does not.

#include <ATen/TensorOperators.h>
#include <ATen/ops/grid_sampler.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>

#include "bitflock/exec/operators.h"

namespace bitflock {
namespace {

// As LibTorch numbers them.
enum Mode : std::uint8_t { kLinear, kNearest, kCubic };
enum Padding : std::uint8_t { kZeros, kBorder, kReflection };

struct Sampling {
  Mode mode;
  Padding padding;
  bool corners;
};

struct Tap {
  at::Tensor place;
  at::Tensor weight;
};

at::Tensor brought_inside(at::Tensor place, double size, Sampling how) {
  if (how.padding == kZeros) return place;
  const double low = how.corners ? 0 : -0.5;
  const double span = how.corners ? size - 1 : size;
  if (how.padding == kReflection && span > 0)
    place = low + span - ((place - low).remainder(2 * span) - span).abs();
  return place.clamp(0, size - 1);
}

at::Tensor cubic_tap(const at::Tensor& distance, bool is_near) {
  constexpr double kSharpness = -0.75;
  if (is_near) return ((kSharpness + 2) * distance - (kSharpness + 3)) * distance.square() + 1;
  return kSharpness * (((distance - 5) * distance + 8) * distance - 4);
}

// The elements along one axis that each coordinate reads.
std::vector<Tap> taps_along(const at::Tensor& coordinate, std::int64_t length, Sampling how) {
  const auto size = static_cast<double>(length);
  at::Tensor place =
      how.corners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
  if (how.mode != kCubic) place = brought_inside(place, size, how);
  const at::Tensor before = place.detach().floor();
  const at::Tensor past = place - before;
  std::vector<Tap> taps;
  if (how.mode == kNearest) taps = {{place.detach().round(), at::ones_like(place)}};
  if (how.mode == kLinear) taps = {{before, 1 - past}, {before + 1, past}};
  for (int offset = -1; how.mode == kCubic && offset <= 2; ++offset) {
    taps.push_back(
        {brought_inside(before + offset, size, how),
         cubic_tap(offset <= 0 ? past - offset : offset - past, offset == 0 || offset == 1)});
  }
  for (Tap& tap : taps) {
    const at::Tensor inside = (tap.place >= 0).logical_and(tap.place < size);
    tap = {at::where(inside, tap.place, 0).to(at::kLong), tap.weight * inside};
  }
  return taps;
}

at::Tensor gathered(const at::Tensor& input, const at::Tensor& grid, Sampling how) {
  const at::Tensor points = grid.flatten(1, -2).unsqueeze(1);
  TORCH_CHECK(points.size(-1) == input.dim() - 2, "its grid does not fit its input");
  std::vector<Tap> taps = taps_along(points.select(-1, points.size(-1) - 1), input.size(2), how);
  for (std::int64_t axis = 3; axis < input.dim(); ++axis) {
    const std::int64_t length = input.size(axis);
    const std::vector<Tap> earlier = std::exchange(taps, {});
    for (const Tap& own : taps_along(points.select(-1, input.dim() - 1 - axis), length, how)) {
      for (const Tap& tap : earlier)
        taps.push_back({tap.place * length + own.place, tap.weight * own.weight});
    }
  }
  const at::Tensor rows = input.flatten(2);
  at::Tensor sum = input.new_zeros({});
  for (const Tap& tap : taps)
    sum = sum + rows.gather(2, tap.place.expand({-1, input.size(1), -1})) * tap.weight;
  return sum.unflatten(2, grid.sizes().slice(1, grid.dim() - 2));
}

Tensors grid_sample(const OpCall& call) {
  const auto mode = call.node.attribute<std::string>("mode", "linear");
  const auto padding = call.node.attribute<std::string>("padding_mode", "zeros");
  const Mode smooth = mode.ends_with("cubic") ? kCubic : kLinear;
  const Padding repeated = padding == "border" ? kBorder : kReflection;
  const Sampling how{mode == "nearest" ? kNearest : smooth, padding == "zeros" ? kZeros : repeated,
                     call.node.integer("align_corners", 0) != 0};
  return {call[0].is_cpu() ? at::grid_sampler(call[0], call[1], how.mode, how.padding, how.corners)
                           : gathered(call[0], call[1], how)};
}

}  // namespace

std::vector<Operator> grid_operators() { return {{"GridSample", 2, grid_sample}}; }

}  // namespace bitflock
