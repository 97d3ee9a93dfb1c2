// Operators that move or select elements. Their results keep their input's codes.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "bitflock/graph/builder.h"
#include "bitflock/targets/litert/lowering.h"

namespace bitflock::litert {
namespace {

void reshape(Lowering& lowering, const Node& node) {
  std::ignore = lowering.constant(node, 1);
  lowering.set(node.outputs[0], lowering.network().reshaped(lowering.value(node.inputs[0]),
                                                            lowering.sizes(node.outputs[0])));
}

void transpose(Lowering& lowering, const Node& node) {
  Ints reversed = counting(lowering.example(node.inputs[0]).dim());
  std::ranges::reverse(reversed);
  lowering.set(node.outputs[0], Network::transposed(lowering.value(node.inputs[0]),
                                                    node.attribute<Ints>("perm", reversed)));
}

void concatenate(Lowering& lowering, const Node& node) {
  Names parts = node.inputs;
  std::erase_if(parts,
                [&](const std::string& name) { return lowering.example(name).numel() == 0; });
  const Ints sizes = lowering.sizes(node.outputs[0]);
  const Ending ending = lowering.ending(node.outputs[0], parts);
  Placed result{0, lowering.leading_order(parts, sizes.size())};
  Ids inputs;
  for (const std::string& name : parts)
    inputs.push_back(lowering.aligned(name, result.order, ending, true));
  result.id = lowering.network().add(kConcatenation, inputs, stored(sizes, result.order),
                                     ending.coding, {result.place_of(node.integer("axis", 0))});
  lowering.finish(result, ending);
}

// The node itself shows where it starts and how it steps, on an axis whose elements count up.
void slice(Lowering& lowering, const Node& node) {
  Tensors inputs = {at::Tensor()};
  for (std::size_t input = 1; input < node.inputs.size(); ++input)
    inputs.push_back(lowering.constant(node, input));
  const at::Tensor input = lowering.example(node.inputs[0]);
  std::vector<Ints> starts(node.outputs.size());
  std::vector<Ints> steps(node.outputs.size());
  for (std::int64_t axis = 0; axis < input.dim(); ++axis) {
    inputs[0] = at::arange(input.size(axis)).expand_as(input.movedim(axis, -1)).movedim(-1, axis);
    for (std::size_t i = 0; const at::Tensor& part : run_node({node, inputs})) {
      if (part.numel() == 0) refuse(node, "a result is empty");
      at::Tensor line = part.movedim(axis, -1);
      while (line.dim() > 1) line = line[0];
      const Ints places = to_ints(line);
      starts[i].push_back(places[0]);
      steps[i++].push_back(places.size() > 1 ? places[1] - places[0] : 1);
    }
  }
  for (std::size_t i = 0; const std::string& output : node.outputs) {
    lowering.set(output, lowering.network().sliced(lowering.value(node.inputs[0]), starts[i],
                                                   lowering.sizes(output), steps[i]));
    ++i;
  }
}

void pad(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  Placed input = lowering.value(node.inputs[0]);
  const Ints pads = to_ints(lowering.constant(node, 1));
  const Ints axes =
      node.has_input(3) ? to_ints(lowering.constant(node, 3)) : counting(input.order.size());
  Ints before(input.order.size());
  Ints after(input.order.size());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t axis = at::maybe_wrap_dim(axes[i], std::ssize(before));
    before[axis] = pads[i];
    after[axis] = pads[i + axes.size()];
  }
  const auto mode = node.attribute<std::string>("mode", "constant");
  if (std::ranges::min(pads) < 0 || (mode != "constant" && mode != "reflect"))
    refuse(node, "LiteRT pads only by a constant or by reflection, and does not crop");
  const float fill = node.has_input(2) ? lowering.constant(node, 2).item<float>() : 0;
  if (fill != 0) input = network.as(input, lowering.coding_after(node.outputs[0]));
  const Placed result = network.padded(input, before, after, mode == "constant" ? fill : 0);
  if (mode == "reflect" && result.id != input.id) {
    network.subgraph.operations.back().builtin = kMirrorPad;
    network.subgraph.operations.back().options = {Flag{0}};
  }
  lowering.set(node.outputs[0], result);
}

void gather(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const Placed input = lowering.value(node.inputs[0]);
  Ints sizes = network.sizes(input);
  const std::int64_t axis = at::maybe_wrap_dim(node.integer("axis", 0), std::ssize(sizes));
  const at::Tensor& given = lowering.example(node.inputs[1]);
  const std::int64_t length = std::exchange(sizes[axis], given.numel());
  Placed result = input;
  if (lowering.is_constant(node.inputs[1]) && given.numel() == 1) {
    Ints starts(sizes.size());
    starts[axis] = given.remainder(length).item<std::int64_t>();
    result = network.sliced(input, starts, sizes, Ints(sizes.size(), 1));
  } else {
    const Placed places = network.reshaped(lowering.value(node.inputs[1]), {given.numel()});
    const Id inside =
        lowering.is_constant(node.inputs[1])
            ? network.constant(given.flatten().remainder(length), {at::kInt})
            : network.combine(kFloorMod, places, static_cast<double>(length), {at::kInt}).id;
    result.id = network.add(kGather, {input.id, inside}, stored(sizes, input.order),
                            network.coding(input.id), {input.place_of(axis)});
  }
  lowering.set(node.outputs[0], network.reshaped(result, lowering.sizes(node.outputs[0])));
}

// By places in the stored input as one row.
void gather_elements(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const Placed input = lowering.value(node.inputs[0]);
  Placed places = lowering.value(node.inputs[1]);
  const Ints shape = network.shape(input.id);
  const Ints sizes = network.sizes(places);
  const std::int64_t along = input.place_of(node.integer("axis", 0));
  const Coding whole{at::kInt};
  at::Tensor offsets = at::zeros(sizes, at::kLong);
  std::int64_t stride = 1;
  for (std::int64_t place = std::ssize(shape) - 1; place >= 0; stride *= shape[place--]) {
    const std::int64_t axis = input.order[place];
    if (place == along) {
      places = network.combine(kFloorMod, places, static_cast<double>(shape[place]), whole);
      places = network.combine(kMul, places, static_cast<double>(stride), whole);
    } else {
      offsets.movedim(axis, -1).add_(at::arange(sizes[axis]) * stride);
    }
  }
  const Ints result = network.shape(places.id);
  const Id flat = network.add(
      kAdd, {places.id, network.constant(offsets.permute(places.order), whole)}, result, whole);
  const Id row = network.reshaped({input.id, counting(shape.size())}, {stride}).id;
  lowering.set(node.outputs[0],
               {network.add(kGather, {row, flat}, result, network.coding(row)), places.order});
}

void repeat(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  std::ignore = lowering.constant(node, 1);
  const Ints sizes = lowering.sizes(node.outputs[0]);
  Ints given = lowering.sizes(node.inputs[0]);
  given.insert(given.begin(), sizes.size() - given.size(), 1);
  Placed result = network.reshaped(lowering.value(node.inputs[0]), given);
  Ints times = sizes;
  std::ranges::transform(sizes, given, times.begin(), std::divides());
  if (sizes != given)
    result.id = network.add(kTile, {result.id, network.numbers(stored(times, result.order))},
                            stored(sizes, result.order), network.coding(result.id));
  lowering.set(node.outputs[0], result);
}

void shuffle_pixels(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const auto block = node.attribute<std::int64_t>("blocksize");
  const bool depth_first = node.attribute<std::string>("mode", "DCR") == "DCR";
  const Ints from = lowering.sizes(node.inputs[0]);
  const Ints to = lowering.sizes(node.outputs[0]);
  Ints blocks = {from[0], from[1], to[2], block, to[3], block};
  Ints permutation = depth_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4};
  if (node.op == "DepthToSpace") {
    blocks = depth_first ? Ints{from[0], block, block, to[1], from[2], from[3]}
                         : Ints{from[0], to[1], block, block, from[2], from[3]};
    permutation = depth_first ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3};
  }
  const Placed apart = network.reshaped(lowering.value(node.inputs[0]), blocks);
  lowering.set(node.outputs[0], network.reshaped(Network::transposed(apart, permutation), to));
}

}  // namespace

std::vector<Rule> move_rules() {
  return {{"Concat", concatenate},
          {"DepthToSpace", shuffle_pixels},
          {"Expand", repeat},
          {"Flatten", reshape},
          {"Gather", gather},
          {"GatherElements", gather_elements},
          {"Pad", pad},
          {"Reshape", reshape},
          {"Slice", slice},
          {"SpaceToDepth", shuffle_pixels},
          {"Split", slice},
          {"Squeeze", reshape},
          {"Tile", repeat},
          {"Transpose", transpose},
          {"Unsqueeze", reshape}};
}

}  // namespace bitflock::litert
