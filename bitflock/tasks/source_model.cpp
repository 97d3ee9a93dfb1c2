#include "bitflock/tasks/source_model.h"

#include <fmt/ranges.h>

#include "bitflock/exec/flow.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

Model probed(Graph graph, Runtime runtime, const Tensors& example, Fleet& fleet) {
  runtime.batching = probe_batching(graph, runtime, feeds_for(graph, example), fleet.threads());
  return {std::move(graph), runtime};
}

}  // namespace

Tensors SourceModel::load(Graph graph, const Runtime& runtime, Fleet& fleet) {
  model = probed(std::move(graph), runtime, example, fleet);
  return FixedModel(model, fleet.threads())(example);
}

void SourceModel::adopt(const Normalization& normalization, Basis reason, Settings& settings) {
  normalization.set(settings);
  how = normalization.applied_to(how);
  basis = std::move(reason);
}

std::string SourceModel::input_text(const Settings& settings) const {
  if (!caption.empty()) return caption;
  return fmt::format("input: {} {}, mean [{:.4g}], std [{:.4g}] ({})",
                     settings.spelled("data.size"), how.channels,
                     fmt::join(settings.list<double>("data.mean"), ","),
                     fmt::join(settings.list<double>("data.std"), ","), basis.why);
}

std::int64_t SourceModel::pixels() const {
  if (how.height > 0) return how.height * how.width;
  return std::max<std::int64_t>(1, std::ranges::max(example, {}, &at::Tensor::numel).numel() / 3);
}

Model SourceModel::counterpart(Graph graph, const std::string& name, Fleet& fleet) const {
  const auto signature = [&](const Model& of) {
    std::vector<Ints> sizes;
    for (const at::Tensor& output : FixedModel(of, fleet.threads())(example))
      sizes.push_back(output.sizes().vec());
    return sizes;
  };
  try {
    graph.metadata.erase(kCandidatesKey);
    if (how.height > 0)
      graph = resize_input(std::move(graph), {how.height, how.width}, how.model_takes_nhwc);
    if (model.graph.metadata.contains(kCandidatesKey)) mark_candidates(graph);
    Model other = probed(std::move(graph), model.runtime, example, fleet);
    if (signature(other) == signature(model)) return other;
    throw InputError("its outputs are {}, not {}", signature(other), signature(model));
  } catch (const InputError& error) {
    throw InputError("'{}' does not fit the model: {}", name, error.what());
  }
}

Runtime runtime_for(Settings& settings, Fleet& fleet) {
  Runtime runtime{.device = fleet.device(),
                  .integer = settings.text("quant.arithmetic") == "integer",
                  .cpu = kernels::this_cpu()};
  const std::string fastest = fleet.once([&] { return std::string(runtime.fastest_gradients()); });
  settings.fill("train.gradients", fastest);
  static const std::map<std::string, Gradients> formats = {{"float32", Gradients::float32},
                                                           {"bfloat16", Gradients::bfloat16},
                                                           {"int8", Gradients::int8}};
  if (runtime.device.is_cpu() || runtime.has_bfloat16())
    runtime.gradients = formats.at(settings.text("train.gradients"));
  return runtime;
}

Key initial_key(const Settings& settings) {
  return Key(settings.integer("seed")).with(Purpose::initialize);
}

}  // namespace bitflock
