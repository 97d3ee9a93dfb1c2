#include "bitflock/codebook/tuning.h"

#include <ATen/TensorOperators.h>

#include "bitflock/graph/codebooks.h"
#include "bitflock/quant/precision.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

// These were chosen on ResNet-20 with 10,000 images, and on ResNet-18 with 500.
constexpr double kWeightPace = 12;
constexpr double kCodewordBoost = 60;
constexpr double kEnoughImages = 10000;
constexpr double kFewBlocks = 8;

// Large steps undo what clustering has found, and few images cannot teach that back. Codewords
// that many blocks share move them all alike, which adds up.
double boost_of(const Codebook& codebook, const Training& training) {
  const TrainingBatches& batches = training.batches;
  const auto seen = static_cast<double>(
      std::min(batches.samples.size(), batches.images_before(training.schedule.steps)));
  const double blocks = static_cast<double>(codebook.indices.numel()) /
                        static_cast<double>(codebook.codewords.size(0));
  return kCodewordBoost * std::min(1.0, seen / kEnoughImages) *
         std::sqrt(std::min(1.0, kFewBlocks / blocks));
}

}  // namespace

void measure_in_own_sizes(Training& training) {
  const Graph& graph = training.student.graph;
  const Links links(graph);
  const auto set_units = [&](const std::string& name, const at::Tensor& units) {
    const auto found = std::ranges::find(training.trainable, name, &Trainable::name);
    const at::Tensor positive = units.clamp_min(1e-12);
    const std::span<const float> values = elements<float>(positive);
    if (found != training.trainable.end()) found->units = {values.begin(), values.end()};
  };
  for (const Node* layer : quantizable_layers(graph)) {
    const at::Tensor weights = graph.constant(*layer, 1);
    const std::int64_t axis = output_axis(*layer, weights);
    const at::Tensor filters = filters_of(weights, axis);
    const at::Tensor lengths = filters.square().sum(1).sqrt();
    set_units(own_bias(*layer, graph, links), lengths);
    const std::optional<Codebook> codebook = codebook_of(graph, layer->inputs[1]);
    const double pace = kWeightPace / static_cast<double>(filters.size(1)) *
                        (codebook ? boost_of(*codebook, training) : 1);
    set_units(layer->inputs[1], (axis == 0 ? lengths : lengths.median()) * pace);
  }
}

bool is_worse(const Graph& tuned, const Graph& before, const Model& exact, const Losses& task,
              const PlainSlices& slices, Fleet& fleet) {
  const Names outputs = task.loss_tensors(before);
  const FixedModel original(exact, fleet.threads(), outputs);
  const FixedModel first({before, exact.runtime}, fleet.threads(), outputs);
  const FixedModel second({tuned, exact.runtime}, fleet.threads(), outputs);
  const auto growth_in = [&](const Slice& slice) {
    const Tensors wanted = original(slice.inputs);
    return std::vector{(task.teacher_loss(second(slice.inputs), wanted) -
                        task.teacher_loss(first(slice.inputs), wanted))
                           .item<double>()};
  };
  double growth = 0;
  Progress silence;
  sweep_samples(slices, fleet, silence, "judging the fine-tuning", [&](const Batch<Slice>& batch) {
    for (const std::vector<double>& part : fleet.gather(batch, growth_in)) growth += part[0];
  });
  return growth > 0;
}

}  // namespace bitflock
