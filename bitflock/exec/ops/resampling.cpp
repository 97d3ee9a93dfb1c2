// Resize, which reads a tensor between its elements.

#include "bitflock/exec/ops/resampling.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <ATen/ops/upsample_nearest2d.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "bitflock/device/gpu.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

struct Stretch {
  std::int64_t from;
  std::int64_t to;
  float scale;

  [[nodiscard]] bool is_none() const { return from == to && scale == 1; }
};

bool is_given(const at::Tensor& input) { return input.defined() && input.numel() > 0; }

std::string transformation_of(const Node& node) {
  return node.attribute<std::string>("coordinate_transformation_mode", "half_pixel");
}

std::vector<Stretch> stretches_of(Call call) {
  std::vector<Stretch> all;
  for (const std::int64_t size : call[0].sizes()) all.push_back({size, size, 1});
  Ints axes = call.node.attribute<Ints>("axes", counting(all.size()));
  const at::Tensor given = call[is_given(call[3]) ? 3 : 2];
  TORCH_CHECK(is_given(given) && given.numel() == std::ssize(axes),
              "it needs a scale or a size for each axis");
  std::vector<float> scales;
  for (std::int64_t i = 0; i < std::ssize(axes); ++i) {
    axes[i] = at::maybe_wrap_dim(axes[i], call[0].dim());
    Stretch& stretch = all[axes[i]];
    if (given.is_floating_point()) {
      stretch.scale = given[i].item<float>();
      stretch.to = static_cast<std::int64_t>(static_cast<float>(stretch.from) * stretch.scale);
    } else if (const auto size = given[i].item<std::int64_t>();
               axes[i] != 0 || size != call.baked_batch) {
      stretch.to = size;
      stretch.scale = static_cast<float>(size) / static_cast<float>(stretch.from);
    }
    scales.push_back(stretch.scale);
  }
  const auto policy = call.node.attribute<std::string>("keep_aspect_ratio_policy", "stretch");
  if (policy == "stretch" || given.is_floating_point()) return all;
  for (const std::int64_t axis : axes) {
    all[axis].scale = policy == "not_larger" ? std::ranges::min(scales) : std::ranges::max(scales);
    all[axis].to = std::llround(static_cast<float>(all[axis].from) * all[axis].scale);
  }
  return all;
}

// In float, as runtimes do: near a tie, that decides which element is the nearest.
float source_of(std::int64_t index, Stretch stretch, const std::string& transformation) {
  const auto place = static_cast<float>(index);
  const auto from = static_cast<float>(stretch.from);
  const auto to = static_cast<float>(stretch.to);
  const float centred = (place + 0.5F) / stretch.scale - 0.5F;
  if (transformation == "half_pixel") return centred;
  if (transformation == "asymmetric") return place / stretch.scale;
  if (transformation == "pytorch_half_pixel") return to > 1 ? centred : 0;
  if (transformation == "align_corners") return to > 1 ? place * (from - 1) / (to - 1) : 0;
  TORCH_CHECK(transformation == "half_pixel_symmetric", "its transformation '", transformation,
              "' is not supported");
  return centred + from / 2 * (1 - to / (stretch.scale * from));
}

at::Tensor nearest_places(const Node& node, Stretch stretch) {
  const auto rule = node.attribute<std::string>("nearest_mode", "round_prefer_floor");
  const std::string transformation = transformation_of(node);
  Ints places;
  for (std::int64_t index = 0; index < stretch.to; ++index) {
    const float source = source_of(index, stretch, transformation);
    float place = std::ceil(source - (rule == "ceil" ? 0 : 0.5F));
    if (rule == "floor" || rule == "round_prefer_ceil")
      place = std::floor(source + (rule == "floor" ? 0 : 0.5F));
    places.push_back(
        std::clamp<std::int64_t>(static_cast<std::int64_t>(place), 0, stretch.from - 1));
  }
  return int_tensor(places);
}

double cubic_weight(double distance, double a) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

// [from, to]: how much of each input element goes into each output element.
at::Tensor blending(const Node& node, Stretch stretch, bool cubic) {
  const double squeeze = node.integer("antialias", 0) != 0 ? std::min(stretch.scale, 1.0F) : 1;
  const double reach = (cubic ? 2 : 1) / squeeze;
  const auto sharpness = node.attribute<float>("cubic_coeff_a", -0.75F);
  const bool inside_only = node.integer("exclude_outside", 0) != 0;
  const std::string transformation = transformation_of(node);
  const at::Tensor weights = at::zeros({stretch.from, stretch.to}, at::kDouble);
  auto cells = weights.accessor<double, 2>();
  for (std::int64_t index = 0; index < stretch.to; ++index) {
    const double source = source_of(index, stretch, transformation);
    for (auto tap = std::llround(std::ceil(source - reach));
         static_cast<double>(tap) <= source + reach; ++tap) {
      const std::int64_t place = std::clamp<std::int64_t>(tap, 0, stretch.from - 1);
      if (place != tap && inside_only) continue;
      const double distance = std::abs(static_cast<double>(tap) - source) * squeeze;
      cells[place][index] += cubic ? cubic_weight(distance, sharpness) : 1 - distance;
    }
  }
  return weights / weights.sum(0);
}

// The two commonest kinds, which LibTorch does far quicker; else undefined.
at::Tensor enlarged_image(Call call, const std::vector<Stretch>& all, const std::string& mode) {
  if (all.size() != 4 || !all[0].is_none() || !all[1].is_none() || !call[0].is_floating_point())
    return {};
  const Ints sizes = {all[2].to, all[3].to};
  const auto both = [&](auto holds) { return holds(all[2]) && holds(all[3]); };
  if (!repeats_of(call).empty()) return at::upsample_nearest2d(call[0], sizes);
  const std::string transformation = transformation_of(call.node);
  const bool corners = transformation == "align_corners";
  if (!call[0].is_cpu()) return {};  // a GPU adds up the gradient in no fixed order
  if (mode != "linear" || !both([](Stretch stretch) { return stretch.to > stretch.from; }) ||
      (!corners && !transformation.ends_with("half_pixel"))) {
    return {};
  }
  return at::upsample_bilinear2d(call[0], sizes, corners, all[2].scale, all[3].scale);
}

Tensors resize(Call call) {
  const std::vector<Stretch> all = stretches_of(call);
  // ONNX Runtime copies what keeps its size, whatever the scales.
  if (std::ranges::all_of(all, [](Stretch stretch) { return stretch.to == stretch.from; }))
    return {call[0]};
  const auto mode = call.node.attribute<std::string>("mode", "nearest");
  at::Tensor result = enlarged_image(call, all, mode);
  if (result.defined()) return {result};
  result = call[0];
  for (std::int64_t axis = 0; axis < std::ssize(all); ++axis) {
    if (all[axis].is_none()) continue;
    if (mode == "nearest") {
      result = result.index_select(
          axis, to_device(nearest_places(call.node, all[axis]), result.device()));
    } else {
      TORCH_CHECK(result.is_floating_point(), "only floats can be interpolated");
      result = result.movedim(axis, -1)
                   .matmul(to_device(
                       blending(call.node, all[axis], mode == "cubic").to(result.scalar_type()),
                       result.device()))
                   .movedim(-1, axis);
    }
  }
  return {result};
}

}  // namespace

Ints repeats_of(Call call) {
  const std::vector<Stretch> all = stretches_of(call);
  if (all.size() != 4 || !all[0].is_none() || !all[1].is_none() ||
      call.node.attribute<std::string>("mode", "nearest") != "nearest")
    return {};
  Ints repeats;
  for (const Stretch stretch : {all[2], all[3]}) {
    if (stretch.from == 0 || stretch.to == 0 || stretch.to % stretch.from != 0) return {};
    repeats.push_back(stretch.to / stretch.from);
    for (std::int64_t index = 0;
         const std::int64_t place : to_ints(nearest_places(call.node, stretch))) {
      if (place != index++ / repeats.back()) return {};
    }
  }
  return repeats;
}

std::vector<Operator> resampling_operators() {
  return {{"Resize", 1, resize, kRelays | kTakesNumbers | kInOpset11}};
}

}  // namespace bitflock
