// Operators that read a map at computed places. On a GPU, LibTorch's own sampler adds up its
// gradient in no fixed order, but gather does not.

#include <ATen/TensorOperators.h>
#include <ATen/ops/grid_sampler.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>

#include <ATen/ops/arange.h>
#include <ATen/ops/broadcast_tensors.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/meshgrid.h>
#include <ATen/ops/stack.h>
#include "bitflock/exec/operators.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/exec/window.h"
#include "bitflock/graph/builder.h"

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

at::Tensor sampled(const at::Tensor& input, const at::Tensor& grid, Sampling how) {
  return input.is_cpu() ? at::grid_sampler(input, grid, how.mode, how.padding, how.corners)
                        : gathered(input, grid, how);
}

// Linearly, at places in pixels. `rows` and `columns` broadcast to [samples, any, any].
at::Tensor sampled_at(const at::Tensor& input, const at::Tensor& rows, const at::Tensor& columns,
                      Padding padding) {
  const at::Tensor grid = at::stack(at::broadcast_tensors({(2 * columns + 1) / input.size(3) - 1,
                                                           (2 * rows + 1) / input.size(2) - 1}),
                                    -1);
  return sampled(input, grid, {kLinear, padding, false});
}

Tensors grid_sample(const OpCall& call) {
  const auto mode = call.node.attribute<std::string>("mode", "linear");
  const auto padding = call.node.attribute<std::string>("padding_mode", "zeros");
  const Mode smooth = mode.ends_with("cubic") ? kCubic : kLinear;
  const Padding repeated = padding == "border" ? kBorder : kReflection;
  const Sampling how{mode == "nearest" ? kNearest : smooth, padding == "zeros" ? kZeros : repeated,
                     call.node.integer("align_corners", 0) != 0};
  return {sampled(call[0], call[1], how)};
}

Tensors affine_grid(Call call) {
  const Ints sizes = to_ints(call[1]);
  Tensors axes;
  for (std::size_t axis = 2; axis < sizes.size(); ++axis) {
    const double end =
        call.node.integer("align_corners", 0) != 0 ? 1 : 1 - 1 / static_cast<double>(sizes[axis]);
    axes.push_back(at::linspace(-end, end, sizes[axis], call[0].options()));
  }
  Tensors points = at::meshgrid(axes, "ij");
  std::ranges::reverse(points);
  points.push_back(at::ones_like(points[0]));
  return {
      at::stack(points, -1).flatten(0, -2).matmul(call[0].mT()).unflatten(1, points[0].sizes())};
}

Tensors deformable_conv(Call call) {
  const kernels::ConvShape shape = conv_shape(call.node, call[0].sizes(), call[1].sizes());
  const std::int64_t sets = shape.batch * call.node.integer("offset_group", 1);
  const std::int64_t taps = shape.rows.kernel * shape.columns.kernel;
  // [sets, the kernel's rows and columns, a row's and a column's offset, the output's]
  const at::Tensor offsets = call[2].reshape(
      {sets, shape.rows.kernel, shape.columns.kernel, 2, shape.rows.output, shape.columns.output});
  const auto places = [&](const kernels::Sweep& sweep, std::int64_t axis) {
    const at::Tensor moved = offsets.select(3, axis);
    const auto steps = [&](std::int64_t count, std::int64_t along) {
      return along_axis(at::arange(count, moved.options()), moved, along);
    };
    return (moved + steps(sweep.kernel, 1 + axis) * sweep.dilation +
            steps(sweep.output, 3 + axis) * sweep.stride - sweep.pad)
        .reshape({sets, taps, -1});
  };
  at::Tensor columns =
      sampled_at(call[0].reshape({sets, -1, shape.rows.input, shape.columns.input}),
                 places(shape.rows, 0), places(shape.columns, 1), kZeros);
  if (call[4].defined()) columns = columns * call[4].reshape({sets, 1, taps, -1});
  const at::Tensor sums =
      call[1]
          .reshape({shape.groups, shape.filters / shape.groups, -1})
          .matmul(columns.reshape({shape.batch, shape.groups, -1, shape.output_pixels()}))
          .reshape({shape.batch, shape.filters, shape.rows.output, shape.columns.output});
  return {call[3].defined() ? sums + along_axis(call[3], sums, 1) : sums};
}

Tensors roi_align(Call call) {
  const Node& node = call.node;
  TORCH_CHECK(node.attribute<std::string>("mode", "avg") == "avg",
              "only its mode avg is supported");
  const Ints bins = {node.integer("output_height", 1), node.integer("output_width", 1)};
  const bool centred =
      node.attribute<std::string>("coordinate_transformation_mode", "half_pixel") == "half_pixel";
  const at::Tensor boxes =
      call[1].detach().cpu() * node.attribute<float>("spatial_scale", 1) - (centred ? 0.5 : 0);
  Tensors crops;
  for (const std::int64_t image : to_ints(call[2])) {
    const auto places = [&](std::int64_t axis) {
      const at::Tensor ends = boxes[std::ssize(crops)].slice(0, 1 - axis, 4, 2);
      const double length = std::max((ends[1] - ends[0]).item<double>(), centred ? 0.0 : 1.0);
      std::int64_t count = node.integer("sampling_ratio", 0);
      if (count <= 0) count = std::llround(std::ceil(length / static_cast<double>(bins[axis])));
      count = std::max<std::int64_t>(count, 1) * bins[axis];
      return (at::arange(count, call[0].options()) + 0.5) * (length / static_cast<double>(count)) +
             ends[0].item<double>();
    };
    const at::Tensor rows = places(0).reshape({1, -1, 1});
    const at::Tensor columns = places(1).reshape({1, 1, -1});
    const at::Tensor near =
        (rows >= -1) & (rows <= call[0].size(2)) & (columns >= -1) & (columns <= call[0].size(3));
    const at::Tensor crop = sampled_at(call[0].narrow(0, image, 1), rows, columns, kBorder) * near;
    crops.push_back(crop[0].unflatten(2, {bins[1], -1}).unflatten(1, {bins[0], -1}).mean({2, 4}));
  }
  return {crops.empty() ? call[0].new_zeros({0, call[0].size(1), bins[0], bins[1]})
                        : at::stack(crops)};
}

}  // namespace

std::vector<Operator> grid_operators() {
  return {
      {"AffineGrid", 2, affine_grid, kTakesNumbers},
      {"DeformConv", 3, deformable_conv, kHasWeights},
      {"GridSample", 2, grid_sample},
      {"RoiAlign", 3, roi_align},
  };
}

}  // namespace bitflock
