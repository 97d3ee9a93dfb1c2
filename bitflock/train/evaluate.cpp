#include "bitflock/train/evaluate.h"

#include <ATen/TensorOperators.h>

#include <cmath>

#include "bitflock/passes/passes.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

// Each model's tally is the task's, followed by these.
enum Common : std::uint8_t { kImages, kSignal, kNoise, kCommonCount };

void append_tally(Tally& all, const Task& task, const Tensors& outputs, const Tensors& reference,
                  const Slice& slice) {
  const Tally own = task.tally(outputs, reference, slice);
  double signal = 0;
  double noise = 0;
  for (std::size_t i = 0; i < reference.size(); ++i) {
    const at::Tensor exact = reference[i].to(at::kDouble);
    signal += exact.square().sum().item<double>();
    noise += (outputs[i].to(at::kDouble) - exact).square().sum().item<double>();
  }
  all.insert(all.end(), own.begin(), own.end());
  all.insert(all.end(), {static_cast<double>(slice.size()), signal, noise});
}

Metrics metrics_of(std::span<const double> tally, const Task& task, bool compared) {
  const auto common = tally.last(kCommonCount);
  Metrics metrics = task.metrics({tally.begin(), tally.end() - kCommonCount});
  if (compared) {
    constexpr double kFloor = 1e-30;  // keeps the ratio finite for equal or all-zero outputs
    metrics.emplace_back("sqnr",
                         10 * std::log10((common[kSignal] + kFloor) / (common[kNoise] + kFloor)));
  }
  metrics.emplace_back("images", common[kImages]);
  return metrics;
}

}  // namespace

Scores evaluate(const std::vector<Model>& models, const std::optional<Model>& reference,
                const Task& task, const PlainSlices& slices, Fleet& fleet, Progress& progress) {
  const auto ready = [&](const Model& model) {
    return FixedModel({fold_batch_norm(model.graph), model.runtime}, fleet.lanes());
  };
  std::vector<FixedModel> scored;
  for (const Model& model : models) scored.push_back(ready(model));
  const std::optional<FixedModel> original =
      reference ? std::optional(ready(*reference)) : std::nullopt;

  const auto tally_slice = [&](const Slice& slice) {
    Tally tally;
    const Tensors exact = original ? (*original)(slice.inputs) : Tensors{};
    for (const FixedModel& model : scored)
      append_tally(tally, task, model(slice.inputs), exact, slice);
    if (original) append_tally(tally, task, exact, {}, slice);
    return tally;
  };
  Tally total;
  sweep_samples(slices, fleet, progress, "scoring", [&](const Batch<Slice>& batch) {
    for (const Tally& tally : fleet.gather(batch, tally_slice)) {
      total.resize(tally.size());
      for (std::size_t i = 0; i < tally.size(); ++i) total[i] += tally[i];
    }
  });

  Scores scores;
  const std::size_t each = total.size() / (models.size() + (original ? 1 : 0));
  for (std::size_t i = 0; i < models.size(); ++i) {
    scores.models.push_back(
        metrics_of(std::span(total).subspan(i * each, each), task, original.has_value()));
  }
  if (original) scores.reference = metrics_of(std::span(total).last(each), task, false);
  return scores;
}

}  // namespace bitflock
