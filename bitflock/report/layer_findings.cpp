#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "bitflock/exec/flow.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/report/findings.h"

namespace bitflock {
namespace {

constexpr std::int64_t kBins = 60;

// Rows of exact squares, products and rounded squares, with a column for each channel.
at::Tensor moments_of(const at::Tensor& exact, at::Tensor rounded) {
  // Without channels that were added for speed.
  if (exact.dim() > 1 && rounded.dim() > 1) rounded = rounded.slice(1, 0, exact.size(1));
  if (exact.sizes() != rounded.sizes()) return at::zeros({3, 1}, at::kDouble);
  const auto rows = [](const at::Tensor& values) {
    return values.dim() == 4 ? values.movedim(1, 0).flatten(1).to(at::kFloat)
                             : values.reshape({1, -1}).to(at::kFloat);
  };
  const at::Tensor x = rows(exact);
  const at::Tensor y = rows(rounded);
  return at::stack({x.square().sum(1, false, at::kDouble), (x * y).sum(1, false, at::kDouble),
                    y.square().sum(1, false, at::kDouble)})
      .cpu();
}

// Equalizing scales a layer's channels, and the next layer undoes that. So it is no error.
Json decibels_of(const at::Tensor& moments) {
  const auto signal = moments[0].sum().item<double>();
  const auto kept = (moments[1].square() / moments[2].clamp_min(1e-300)).sum().item<double>();
  constexpr double kFinest = 1e-7;  // of float32's products
  if (!std::isnormal(signal)) return {};
  return std::round(-100 * std::log10(std::max(1 - kept / signal, kFinest))) / 10;
}

// The values that reach a quantizer. Those far outside its range count in the outermost bins.
struct Range {
  std::string tensor;
  double low;
  double high;
  std::vector<std::int64_t> counts = std::vector<std::int64_t>(kBins);
  std::int64_t clipped = 0;
  double step = 0;

  static Range of(const Node& quantizer, double step) {
    const QuantizerSpec spec = QuantizerSpec::of(quantizer);
    return {.tensor = quantizer.inputs[0],
            .low = step * static_cast<double>(spec.low - spec.zero_point),
            .high = step * static_cast<double>(spec.high - spec.zero_point),
            .step = step};
  }
  [[nodiscard]] double from() const { return low < 0 ? low - (high - low) / 4 : low; }
  [[nodiscard]] double to() const { return high + (high - low) / (low < 0 ? 4 : 2); }

  void count(const at::Tensor& values) {
    const at::Tensor plain = values.to(at::kCPU, at::kFloat).contiguous();
    const double start = from();
    const double bins_in_one = kBins / (to() - start);
    for (const float value : elements<float>(plain)) {
      const double bin = (value - start) * bins_in_one;
      ++counts[bin > 0 ? static_cast<std::size_t>(std::min<double>(bin, kBins - 1)) : 0];
      // A quantizer that starts at zero may stand in for a ReLU, whose cut is no loss.
      clipped += value > high + step / 2 || (low < 0 && value < low - step / 2) ? 1 : 0;
    }
  }

  [[nodiscard]] Json stored() const {
    const auto all = static_cast<double>(std::reduce(counts.begin(), counts.end()));
    return {{"tensor", tensor},
            {"clip", {low, high}},
            {"clipped", static_cast<double>(clipped) / std::max(all, 1.0)},
            {"span", {from(), to()}},
            {"counts", counts}};
  }
};

struct Sightings {
  Tensors layers;
  std::vector<Range> ranges;
};

std::vector<Range> ranges_in(const Graph& graph) {
  const Flow flow(graph);
  std::vector<Range> ranges;
  for (const Node& node : graph.nodes) {
    if (node.op != kQuantizer || !flow.is_activation(node.inputs[0])) continue;
    if (const at::Tensor scale = graph.constant(node, 1); scale.defined() && scale.numel() == 1)
      ranges.push_back(Range::of(node, scale.item<double>()));
  }
  return ranges;
}

}  // namespace

Json look_into_layers(const Model& rounded, const Graph& exact, const PlainSlices& slices,
                      ThreadPool& threads) {
  const Links links(rounded.graph);
  const Flow flow(exact);
  std::vector<const Node*> layers;
  Names outputs;
  for (const Node& node : exact.nodes) {
    const Node* twin = links.producer(node.outputs[0]);
    if (!is_weighted_layer(exact, node) || !flow.is_activation(node.outputs[0]) ||
        twin == nullptr || twin->op != node.op)
      continue;
    layers.push_back(&node);
    outputs.push_back(node.outputs[0]);
  }
  if (layers.empty()) return Json::object();
  const std::vector<Range> empty = ranges_in(rounded.graph);
  Names wanted = outputs;
  for (const Range& range : empty) {
    if (std::ranges::count(wanted, range.tensor) == 0) wanted.push_back(range.tensor);
  }
  Runtime simulated = rounded.runtime;
  simulated.integer = false;
  const FixedModel original({exact, simulated}, threads, outputs);
  const FixedModel result({rounded.graph, simulated}, threads, wanted);

  std::vector<Sightings> each(slices.count(), {{}, empty});
  threads.for_each(slices.count(), [&](std::int64_t index) {
    const Slice slice = slices.load(index).to(simulated.device);
    const Tensors before = original(slice.inputs);
    const Tensors after = result(slice.inputs);
    for (std::size_t i = 0; i < before.size(); ++i)
      each[index].layers.push_back(moments_of(before[i], after[i]));
    for (Range& range : each[index].ranges)
      range.count(after[std::ranges::find(wanted, range.tensor) - wanted.begin()]);
  });

  Json found = {{"layers", Json::array()}, {"ranges", Json::array()}};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    at::Tensor total = each[0].layers[i];
    for (std::size_t image = 1; image < each.size(); ++image) total = total + each[image].layers[i];
    found["layers"].push_back({{"name", layers[i]->label()}, {"sqnr", decibels_of(total)}});
  }
  std::vector<Json> ranges;
  for (std::size_t i = 0; i < empty.size(); ++i) {
    Range total = empty[i];
    for (const Sightings& seen : each) {
      total.clipped += seen.ranges[i].clipped;
      std::ranges::transform(total.counts, seen.ranges[i].counts, total.counts.begin(),
                             std::plus());
    }
    ranges.push_back(total.stored());
  }
  std::ranges::stable_sort(ranges, std::greater(),
                           [](const Json& range) { return range["clipped"].get<double>(); });
  found["ranges"] = ranges;
  return found;
}

}  // namespace bitflock
