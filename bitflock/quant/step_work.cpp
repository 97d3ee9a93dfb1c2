#include "bitflock/quant/step_work.h"

#include <c10/util/accumulate.h>

#include "bitflock/exec/flow.h"

namespace bitflock {
namespace {

double padded_filters(double filters) { return std::ceil(filters / 16) * 16; }

std::pair<StepKind, Work> work_of_convolution(const Node& node, const at::Tensor& weights,
                                              const Sizes& sizes) {
  const auto count = static_cast<double>(weights.numel());
  const bool is_transposed = has_trait(node, kFiltersOnSecondAxis);
  const auto filters = static_cast<double>(weights.size(0));
  const double pixels = sizes.count(is_transposed ? node.inputs[0] : node.outputs[0]) / filters;
  const double length = count / filters;
  const Work work{1,
                  pixels * length * padded_filters(filters),
                  sizes.count(node.outputs[0]),
                  pixels * length,
                  count,
                  pixels};
  if (is_transposed) return {StepKind::product, work};
  if (is_depthwise(node, weights))
    return {weights.size(0) % 16 == 0 ? StepKind::depthwise : StepKind::odd_depthwise, work};
  if (weights.size(1) % 4 != 0) return {StepKind::narrow_conv, work};
  return {
      weights.numel() == weights.size(0) * weights.size(1) ? StepKind::pointwise : StepKind::conv,
      work};
}

Work work_of_product(const Node& node, const Graph& graph, const Sizes& sizes) {
  const Ints& left = sizes[node.inputs[0]];
  const Ints& result = sizes[node.outputs[0]];
  const at::Tensor weights = graph.constant(node, 1);
  const double outputs = sizes.count(node.outputs[0]);
  const auto filters =
      static_cast<double>(result.empty() ? 1 : std::max<std::int64_t>(result.back(), 1));
  const auto length = static_cast<double>(left.empty() ? 1 : left.back());
  const double rows = outputs / filters;
  return {1,
          rows * length * padded_filters(filters),
          outputs,
          rows * length,
          weights.defined() ? static_cast<double>(weights.numel()) : 0,
          rows};
}

StepKind kind_of_binary(const Node& node, const Sizes& sizes) {
  const bool broadcasts = std::ranges::any_of(node.inputs, [&](const std::string& input) {
    return sizes.count(input) > 1 && sizes.count(input) < sizes.count(node.outputs[0]);
  });
  if (broadcasts) return StepKind::channel_gate;
  return node.op == "Mul" ? StepKind::multiply : StepKind::add;
}

}  // namespace

Sizes Sizes::of(const Model& model, const PlainSlices& slices, Fleet& fleet) {
  const PlainSlices one{slices.samples.draw(1, Key(0).with(Purpose::probe)).first, slices.how, 1};
  ActivationCache cache(model, network_outputs(model.graph), one, fleet);
  const Flow flow(cache.graph());
  Names names;
  for (const Port& input : cache.graph().inputs) names.push_back(input.name);
  for (const Node& node : cache.graph().nodes) {
    // What these give may be a sequence.
    if (!has_trait(node, kOnHost) && node.op != "SplitToSequence")
      names.insert(names.end(), node.outputs.begin(), node.outputs.end());
  }
  std::erase_if(names, [&](const std::string& name) { return !flow.is_activation(name); });
  Sizes sizes{.samples = model.runtime.batching.all_at_once ? 1 : model.runtime.batching.baked};
  if (names.empty()) return sizes;
  const ActivationCache::Part all(cache.part(cache.graph(), 0, names), fleet.threads());
  const Ints listed =
      fleet
          .gather(cache.fronts().pointers().next(),
                  [&](const ActivationCache::Front* front) {
                    Ints own;
                    for (const at::Tensor& tensor : all(front->exact)) {
                      own.push_back(tensor.dim());
                      own.insert(own.end(), tensor.sizes().begin(), tensor.sizes().end());
                    }
                    return own;
                  })
          .front();
  auto next = listed.begin();
  for (const std::string& name : names) {
    sizes.tensors[name] = {next + 1, next + 1 + *next};
    next += 1 + *next;
  }
  return sizes;
}

const Ints& Sizes::operator[](const std::string& tensor) const {
  static const Ints none;
  return tensors.contains(tensor) ? tensors.at(tensor) : none;
}

double Sizes::count(const std::string& tensor) const {
  return static_cast<double>(c10::multiply_integers((*this)[tensor]));
}

std::pair<StepKind, Work> work_of(const Node& node, const Graph& graph, const Sizes& sizes) {
  if (has_trait(node, kConvolves) && graph.constant(node, 1).defined())
    return work_of_convolution(node, graph.constant(node, 1), sizes);
  if (multiplies(node)) return {StepKind::product, work_of_product(node, graph, sizes)};

  const std::string& map = has_trait(node, kPoolsGlobally) ? node.inputs[0] : node.outputs[0];
  const Ints& own = sizes[map];
  Work work{.outputs = sizes.count(map)};
  const auto rows_along = [&](std::int64_t axis) {
    const std::size_t place = axis < 0 ? axis + own.size() : axis;
    return place < own.size() && own[place] > 0 ? work.outputs / static_cast<double>(own[place])
                                                : 1;
  };
  work.rows = rows_along(own.size() == 4 ? 1 : -1);
  if (has_trait(node, kPoolsGlobally)) return {StepKind::global_pool, work};
  if (has_trait(node, kPools)) {
    work.inputs = work.outputs *
                  static_cast<double>(c10::multiply_integers(node.attribute<Ints>("kernel_shape")));
    return {has_trait(node, kMovesValues) ? StepKind::max_pool : StepKind::average_pool, work};
  }
  if (has_trait(node, kReshapes)) return {StepKind::move, {}};
  if (has_trait(node, kMovesValues)) {
    work.outputs *= static_cast<double>(node.outputs.size());
    return {node.op == "Transpose" ? StepKind::transpose : StepKind::move, work};
  }
  if (has_trait(node, kRectifier)) return {StepKind::add, work};
  if (has_trait(node, kUnary)) return {StepKind::curve, work};
  if (has_trait(node, kBinary)) return {kind_of_binary(node, sizes), work};
  if (node.op == "Concat") return {StepKind::concat, work};
  if (node.op == "Resize") return {StepKind::resize, work};
  if (has_trait(node, kNormalizesRows | kGivesProbabilities)) {
    work.rows = rows_along(node.integer("axis", -1));
    return {StepKind::normalize, work};
  }
  if (node.has_input(0)) work.outputs = std::max(work.outputs, sizes.count(node.inputs[0]));
  return {StepKind::add, work};
}

}  // namespace bitflock
