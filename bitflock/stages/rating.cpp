#include "bitflock/stages/rating.h"

#include "bitflock/device/gpu.h"
#include "bitflock/graph/builder.h"
#include "bitflock/passes/passes.h"
#include "bitflock/stages/judge.h"
#include "bitflock/tasks/table.h"
#include "bitflock/train/evaluate.h"

namespace bitflock {
namespace {

// Changes that leave any task's labels true.
at::Tensor fainter(const at::Tensor& images) { return (images + images.mean()) / 2; }
at::Tensor noisier(const at::Tensor& images) {
  constexpr double kShare = 0.1;
  const at::Tensor noise = normal_tensor(images.sizes().vec(), kShare, Key(0).with(Purpose::probe));
  return images + to_device(noise, images.device()) * images.std();
}

double allowed_drop(const Settings& settings) {
  return settings.has("quant.max_drop") ? settings.real("quant.max_drop") : kTolerableDrop;
}

}  // namespace

Rating Rater::by_predictions(const Model& model) const {
  const Workspace& work = context_.work;
  const Settings& settings = context_.settings();
  const Closeness closeness =
      compare(model, original_, *work.task, work.slices(context_.judged), context_.fleet);
  if (closeness.drop) return {*closeness.drop, allowed_drop(settings) - *closeness.drop + 1e-9};
  if (settings.has("quant.max_drop"))
    throw InputError(
        "quant.max_drop needs labels, since the float model finds nothing in the held-out images");
  // The guard's two limits lie so far apart.
  constexpr double kTolerableDecibels = 7;
  constexpr double kWidest = 1e10;
  const double over = 10 * std::log10(std::clamp(closeness.excess, 1 / kWidest, kWidest));
  return {over, (has_caps(settings) ? kTolerableDecibels : 0) - over};
}

double Rater::error_on_new_images(double own_error) const {
  constexpr double kSignOfLearningByHeart = 3;
  constexpr double kMostError = 8;  // which bounds the harm of a false sign
  if (own_error * kSignOfLearningByHeart >= kMostError) return own_error;
  const Workspace& work = context_.work;
  const FixedModel fixed({fold_batch_norm(original_.graph), original_.runtime},
                         context_.fleet.threads());
  // The least, since a task that is really so easy will bear one of the changes.
  double error = kMostError;
  for (const auto change : {fainter, noisier}) {
    const auto forward = [&](Tensors inputs) {
      if (inputs[0].is_floating_point()) inputs[0] = change(inputs[0]);
      return fixed(inputs);
    };
    Progress silence;
    const Metrics metrics = evaluate_forward(forward, std::nullopt, *work.task,
                                             work.slices(context_.judged), context_.fleet, silence);
    error = std::min(error, 100 - metrics.front().second);
  }
  return error > own_error * kSignOfLearningByHeart ? error : own_error;
}

Rating Rater::rate(const Model& model, bool is_pruned) {
  const Workspace& work = context_.work;
  if (!context_.judged.labelled() || !task_of(context_.settings()).reads_outputs)
    return by_predictions(model);
  Progress silence;
  const Scores scores = evaluate({model, original_}, std::nullopt, *work.task,
                                 work.slices(context_.judged), context_.fleet, silence, 1);
  const auto& [name, score] = scores.models[0].front();
  const double exact = scores.models[1].front().second;
  // Percentages of whole images differ by rounding errors.
  const double allowed = allowed_drop(context_.settings()) + 1e-9;
  if (!std::isfinite(exact - score)) return {100, -100};
  if (!is_pruned) return {exact - score, allowed - (exact - score)};

  if (!new_error_) new_error_ = error_on_new_images(100 - exact);
  // The errors that learning by heart hides are independent of pruning's, so their squares add up.
  const auto drop_at = [hidden = *new_error_ * *new_error_ - (100 - exact) * (100 - exact),
                        base = *new_error_](double own) {
    return std::sqrt(hidden + (100 - own) * (100 - own)) - base;
  };
  // The narrowest that passes has often had luck.
  constexpr double kMargin = 0.5;
  const auto error = std::ranges::find(scores.sampling_errors, name, &Metrics::value_type::first);
  const double margin = error != scores.sampling_errors.end() ? kMargin * error->second : 0;
  return {drop_at(score), allowed - drop_at(score - margin)};
}

}  // namespace bitflock
