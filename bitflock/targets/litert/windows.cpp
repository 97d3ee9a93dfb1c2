// Padding, pooling and resizing of maps.

#include "bitflock/targets/litert/windows.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "bitflock/graph/builder.h"
#include "bitflock/targets/litert/lowering.h"

namespace bitflock::litert {
namespace {

using kernels::Sweep;

Id without_zeros(const Network& network, Id map, Sweeps& sweeps) {
  const Operation* source = network.producer(map);
  if (source == nullptr || source->builtin != kPad) return map;
  const Ints pads = to_ints(network.subgraph.tensors[source->inputs[1]].data.flatten());
  if (pads[0] + pads[1] + pads[6] + pads[7] != 0) return map;
  for (std::size_t axis = 1; Sweep& sweep : sweeps) {
    sweep.pad += pads[2 * axis];
    sweep.input -= pads[2 * axis] + pads[2 * axis + 1];
    ++axis;
  }
  return source->inputs[0];
}

Windowed explicitly_padded(Network& network, Id map, const Sweeps& sweeps, float fill) {
  Ints before(4);
  Ints after(4);
  for (std::size_t axis = 1; const Sweep& sweep : sweeps) {
    before[axis] = sweep.pad;
    after[axis++] = std::max<std::int64_t>(0, sweep.reach() - sweep.pad - sweep.input);
  }
  return {network.padded({map, counting(4)}, before, after, fill).id, kValid};
}

bool needs_padding(const Sweep& sweep) { return sweep.pad > 0 || sweep.reach() > sweep.input; }

// These kernels give their input's scale.
Placed in_own_scale(Lowering& lowering, const Node& node, const Ending& ending, const Ints& order) {
  return lowering.network().in_order(lowering.operand(node.inputs[0], ending), order);
}

// LiteRT's mean leaves out what it has padded itself, and counts what it was given.
Windowed for_mean(Network& network, const Node& node, Id map, const Sweeps& sweeps) {
  if (std::ranges::none_of(sweeps, needs_padding)) return {map, kValid};
  const bool counts_pads = node.integer("count_include_pad", 0) != 0;
  if (!counts_pads && pads_same(sweeps)) return {map, kSame};
  const auto overhangs = [](const Sweep& sweep) {
    return sweep.reach() > sweep.pad + sweep.input + sweep.pad_after;
  };
  if (!counts_pads || std::ranges::any_of(sweeps, overhangs))
    refuse(node, "LiteRT cannot leave this padding out of a mean");
  return explicitly_padded(network, map, sweeps, 0);
}

void pool(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const Ints sizes = lowering.sizes(node.inputs[0]);
  if (sizes.size() != 4) refuse(node, "it does not pool over two axes");
  const Sweeps sweeps =
      sweeps_of(node, at::IntArrayRef(sizes).slice(2), node.attribute<Ints>("kernel_shape"));
  if (sweeps[0].dilation * sweeps[1].dilation > 1) refuse(node, "it is dilated");
  const bool averages = node.op == "AveragePool";
  Ending ending = lowering.ending(node.outputs[0], {node.inputs[0]});
  if (!averages) ending.coding = network.coding(lowering.value(node.inputs[0]).id);
  const Placed map = in_own_scale(lowering, node, ending, nhwc());
  const Coding coding = network.coding(map.id);
  const float lowest = std::max(coding.reach().floor, std::numeric_limits<float>::lowest());
  const auto [input, padding] =
      averages ? for_mean(network, node, map.id, sweeps) : windowed(network, map, sweeps, lowest);
  const Id result = network.add(averages ? kAveragePool : kMaxPool, {input},
                                stored(lowering.sizes(node.outputs[0]), nhwc()), coding,
                                {padding, sweeps[1].stride, sweeps[0].stride, sweeps[1].kernel,
                                 sweeps[0].kernel, ending.fuse()});
  lowering.finish({result, nhwc()}, ending);
}

struct Sampling {
  Flag align_corners;
  Flag half_pixel;

  // Where LiteRT reads the input, for each element of the output.
  [[nodiscard]] at::Tensor sources(std::int64_t from, std::int64_t to, bool nearest) const {
    const float step = align_corners != 0 && to > 1
                           ? static_cast<float>(from - 1) / static_cast<float>(to - 1)
                           : static_cast<float>(from) / static_cast<float>(to);
    const double half = half_pixel / 2.0;
    const at::Tensor places = (at::arange(to, at::kFloat) + half) * step;
    return (nearest ? (places + align_corners / 2.0).floor() : places - half).clamp(0, from - 1);
  }
};

// ONNX has many ways to say where it reads, so a ramp is resized to see.
Sampling sampling_of(const Lowering& lowering, const Node& node, const Ints& order, bool nearest) {
  Tensors inputs = lowering.examples(node);
  const at::Tensor input = inputs[0];
  Tensors ramps;
  for (const std::int64_t axis : {order[1], order[2]}) {
    inputs[0] = (input.movedim(axis, -1) + at::arange(input.size(axis))).movedim(-1, axis);
    ramps.push_back(run_node({node, inputs})[0].movedim(axis, -1)[0][0][0]);
  }
  for (const Sampling sampling : {Sampling{0, 0}, Sampling{0, 1}, Sampling{1, 0}}) {
    const auto fits = [&](std::size_t i) {
      return ramps[i].allclose(
          sampling.sources(input.size(order[i + 1]), ramps[i].numel(), nearest), 0, 1e-3);
    };
    if (fits(0) && fits(1)) return sampling;
  }
  refuse(node, "LiteRT places its samples otherwise");
}

void resize(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  for (std::size_t input = 1; input < node.inputs.size(); ++input)
    std::ignore = lowering.constant(node, input);
  const Ints from = lowering.sizes(node.inputs[0]);
  const Ints to = lowering.sizes(node.outputs[0]);
  const auto mode = node.attribute<std::string>("mode", "nearest");
  if (mode == "cubic") refuse(node, "it is cubic");
  if (from.size() != 4 || from[0] != to[0] || (from[1] != to[1] && from[3] != to[3]))
    refuse(node, "it does not resize the two sides of a map");
  const Ints order = from[1] == to[1] ? nhwc() : counting(4);
  const bool nearest = mode == "nearest";
  const auto [corners, half] = sampling_of(lowering, node, order, nearest);
  Ending ending = lowering.ending(node.outputs[0], {node.inputs[0]});
  if (nearest) ending.coding = network.coding(lowering.value(node.inputs[0]).id);
  const Id input = in_own_scale(lowering, node, ending, order).id;
  const std::int64_t unused = 0;
  const Id result =
      network.add(nearest ? kResizeNearest : kResizeBilinear,
                  {input, network.numbers({to[order[1]], to[order[2]]})}, stored(to, order),
                  network.coding(input),
                  nearest ? Options{corners, half} : Options{unused, unused, corners, half});
  lowering.finish({result, order}, ending);
}

}  // namespace

bool pads_same(const Sweeps& sweeps) {
  return std::ranges::all_of(sweeps, [](const Sweep& sweep) {
    return sweep.output == (sweep.input + sweep.stride - 1) / sweep.stride &&
           sweep.pad == std::max<std::int64_t>(0, sweep.reach() - sweep.input) / 2;
  });
}

Windowed windowed(Network& network, const Placed& map, Sweeps sweeps, float fill) {
  const Id input = fill == 0 ? without_zeros(network, map.id, sweeps) : map.id;
  if (std::ranges::any_of(sweeps, needs_padding) && pads_same(sweeps)) return {input, kSame};
  return explicitly_padded(network, input, sweeps, fill);
}

std::vector<Rule> window_rules() {
  return {{"AveragePool", pool}, {"MaxPool", pool}, {"Resize", resize}};
}

}  // namespace bitflock::litert
