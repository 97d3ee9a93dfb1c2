// The weights train as in QAT, but each only between its two nearest codes.

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>

#include "bitflock/base/activity.h"
#include "bitflock/exec/flow.h"
#include "bitflock/exec/quantizer.h"
#include "bitflock/quant/corrections.h"
#include "bitflock/quant/precision.h"
#include "bitflock/quant/qat.h"
#include "bitflock/train/learner.h"

namespace bitflock {
namespace {

constexpr double kBaseRate = 2e-5;  // of biases and scales, as in QAT
constexpr double kTravel = 0.6;     // in codes, over all steps; with more, weights keep flipping
constexpr std::int64_t kMostKeptBytes = std::int64_t{1} << 30;

class Reconstruct : public Losses {
 public:
  [[nodiscard]] Names loss_tensors(const Graph& graph) const override {
    return graph.output_names();
  }
  [[nodiscard]] at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const override {
    return teacher_loss(tensors, slice.targets);
  }
  [[nodiscard]] at::Tensor teacher_loss(const Tensors& tensors,
                                        const Tensors& teachers) const override {
    constexpr double kSilent = 1e-12;
    at::Tensor loss = at::scalar_tensor(0, tensors[0].device());
    for (std::size_t i = 0; i < tensors.size(); ++i)
      loss = loss +
             (tensors[i] - teachers[i]).square().sum() / (teachers[i].square().mean() + kSilent);
    return loss;
  }
};

// Blocks begin at layers, where few activations cross: so a residual block stays whole.
std::vector<std::size_t> block_starts(const ActivationCache& cache) {
  const Flow flow(cache.graph());
  std::vector<std::size_t> starts;
  int layers = 0;
  for (const Node* layer : quantizable_layers(cache.graph())) {
    const auto crossing =
        std::ranges::count_if(cache.crossing(cache.place_of(*layer)),
                              [&](const auto& name) { return flow.is_activation(name); });
    if (starts.empty() || layers >= std::min<std::int64_t>(2 * crossing, 8)) {
      starts.push_back(cache.place_of(*layer));
      layers = 0;
    }
    ++layers;
  }
  starts.push_back(cache.end());
  return starts;
}

// As many samples as fit in memory, at the place where each needs the most.
std::int64_t affordable_samples(const Model& exact, const CalibrationContext& context) {
  ActivationCache cache(exact, context.ends, context.few(1), context.fleet);
  std::int64_t most = 1;
  for (const std::size_t place : block_starts(cache)) {
    cache.advance_exact(place);
    most = std::max(most, context.fleet.gather(cache.fronts().pointers().next(),
                                               [](const ActivationCache::Front* front) {
                                                 Ints bytes = {0};
                                                 for (const auto& [name, tensor] : front->exact)
                                                   bytes[0] +=
                                                       static_cast<std::int64_t>(tensor.nbytes());
                                                 return bytes;
                                               })[0][0]);
  }
  return std::max<std::int64_t>(32, kMostKeptBytes / (2 * most) / 32 * 32);
}

std::vector<Trainable> rounding_trainables(const Graph& block, const QuantOptions& options) {
  std::vector<Trainable> trainable =
      qat_trainables(block, FrozenLayers(block, {}), {true, kBaseRate, options});
  for (const LayerWeight& weight : layer_weights(block)) {
    if (weight.quantizer == nullptr || weight.quantizer->op != kQuantizer) {
      if (block.initializers.at(weight.name).dim() > 1)
        std::erase_if(trainable, [&](const Trainable& any) { return any.name == weight.name; });
      continue;
    }
    std::erase_if(trainable,
                  [&](const Trainable& any) { return any.name == weight.quantizer->inputs[1]; });
    const auto entry = std::ranges::find(trainable, weight.name, &Trainable::name);
    if (entry == trainable.end()) continue;
    const QuantizerSpec spec = QuantizerSpec::of(*weight.quantizer);
    const at::Tensor& values = block.initializers.at(weight.name);
    const at::Tensor scale = along_axis(block.constant(*weight.quantizer, 1), values, spec.axis);
    entry->damp = nullptr;
    entry->floor = channels_last((values / scale).floor() * scale);
    entry->ceiling = channels_last((values / scale).ceil() * scale);
    entry->rate_factor =
        2 * kTravel / static_cast<double>(options.rounding_steps * spec.high) / kBaseRate;
  }
  return trainable;
}

// The exact fronts lie at the block's end by now, and the rounded ones at its beginning.
void train_block(ActivationCache& cache, Model block, const Names& results, Graph& twin,
                 const CalibrationContext& context) {
  const std::int64_t steps = context.options.rounding_steps;
  Training training{.student = std::move(block),
                    .batches = cache.batches(),
                    .schedule = {kBaseRate, steps, steps / 20, true}};
  const Graph& graph = training.student.graph;
  training.trainable = rounding_trainables(graph, context.options);
  const Reconstruct losses;
  Learner learner(training, losses, context.fleet);
  auto slices = cache.fronts().stream(steps, [&](const ActivationCache::Front& front) {
    Slice slice;
    for (const Port& input : graph.inputs) slice.inputs.push_back(front.rounded.at(input.name));
    for (const std::string& name : results) slice.targets.push_back(front.exact.at(name));
    return slice;
  });
  for (std::int64_t step = 0; step < steps; ++step) {
    if (context.fleet.stop_signal() != 0) throw Stopped(context.fleet.stop_signal());
    learner.step(slices.next(), step);
  }
  learner.check();
  for (const auto& [name, value] : learner.weights()) twin.initializers[name] = value;
}

}  // namespace

Graph adaround(const Model& exact, Graph twin, const CalibrationContext& context) {
  set_activity("learning the rounding");
  ActivationCache cache(exact, context.ends, context.few(affordable_samples(exact, context)),
                        context.fleet);
  const Flow flow(cache.graph());
  const std::vector<std::size_t> starts = block_starts(cache);
  const std::int64_t blocks = std::ssize(starts) - 1;
  const std::int64_t images = cache.batches().images_before(context.options.rounding_steps);
  context.progress.begin("learning the rounding", blocks * images, 0);
  for (std::int64_t block = 0; block < blocks; ++block) {
    cache.advance_rounded(twin, starts[block]);
    cache.advance_exact(starts[block + 1]);
    Names results = cache.made_between(starts[block], starts[block + 1]);
    std::erase_if(results, [&](const std::string& name) { return !flow.is_activation(name); });
    if (!results.empty()) {
      Model part = cache.part(twin, starts[block], quantized_names(twin, results));
      const auto is_rounded = [](const LayerWeight& weight) { return weight.quantizer != nullptr; };
      if (std::ranges::any_of(layer_weights(part.graph), is_rounded))
        train_block(cache, std::move(part), results, twin, context);
    }
    context.progress.advance((block + 1) * images, fmt::format("block {}/{}", block + 1, blocks));
  }
  return twin;
}

}  // namespace bitflock
