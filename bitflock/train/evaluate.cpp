#include "bitflock/train/evaluate.h"

#include <ATen/TensorOperators.h>

#include "bitflock/passes/passes.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

// One model's results on some images.
struct Account {
  double images = 0;
  double signal = 0;
  double noise = 0;
  Tally own;

  static void append(Tally& all, const Task& task, const Tensors& outputs, const Tensors& reference,
                     const Slice& slice) {
    const Tally own = task.tally(outputs, reference, slice);
    double signal = 0;
    double noise = 0;
    for (std::size_t i = 0; i < reference.size(); ++i) {
      const at::Tensor exact = reference[i].to(at::kDouble);
      signal += exact.square().sum().item<double>();
      noise += (outputs[i].to(at::kDouble) - exact).square().sum().item<double>();
    }
    all.insert(all.end(), {static_cast<double>(slice.images()), signal, noise,
                           static_cast<double>(own.size())});
    all.insert(all.end(), own.begin(), own.end());
  }

  /// Takes what one `append` wrote from the front of `all`.
  void take(std::span<const double>& all, const Task& task) {
    images += all[0];
    signal += all[1];
    noise += all[2];
    const auto length = static_cast<std::size_t>(all[3]);
    task.add(own, all.subspan(4, length));
    all = all.subspan(4 + length);
  }

  [[nodiscard]] Metrics metrics(const Task& task, bool compared) const {
    Metrics metrics = task.metrics(own);
    constexpr double kFloor = 1e-30;  // keeps the ratio finite for equal or all-zero outputs
    if (compared)
      metrics.emplace_back("sqnr", 10 * std::log10((signal + kFloor) / (noise + kFloor)));
    metrics.emplace_back("images", images);
    return metrics;
  }
};

Forward forward_of(const Model& model, ThreadPool& threads) {
  const auto fixed =
      std::make_shared<FixedModel>(Model{fold_batch_norm(model.graph), model.runtime}, threads);
  return [fixed](const Tensors& inputs) { return (*fixed)(inputs); };
}

Scores score(const std::vector<Forward>& models, const std::optional<Model>& reference,
             const Task& task, const PlainSlices& slices, Fleet& fleet, Progress& progress) {
  const Forward original = reference ? forward_of(*reference, fleet.threads()) : nullptr;
  const auto tally_slice = [&](const Slice& slice) {
    Tally tally;
    const Tensors exact = original ? original(slice.inputs) : Tensors{};
    for (const Forward& model : models)
      Account::append(tally, task, model(slice.inputs), exact, slice);
    if (original) Account::append(tally, task, exact, {}, slice);
    return tally;
  };
  std::vector<Account> accounts(models.size() + (original ? 1 : 0));
  sweep_samples(slices, fleet, progress, "scoring", [&](const Batch<Slice>& batch) {
    for (const Tally& tally : fleet.gather(batch, tally_slice)) {
      std::span<const double> rest = tally;
      for (Account& account : accounts) account.take(rest, task);
    }
  });

  Scores scores;
  for (std::size_t i = 0; i < models.size(); ++i)
    scores.models.push_back(accounts[i].metrics(task, reference.has_value()));
  if (original) scores.reference = accounts.back().metrics(task, false);
  return scores;
}

}  // namespace

Scores evaluate(const std::vector<Model>& models, const std::optional<Model>& reference,
                const Task& task, const PlainSlices& slices, Fleet& fleet, Progress& progress) {
  std::vector<Forward> forwards;
  for (const Model& model : models) forwards.push_back(forward_of(model, fleet.threads()));
  return score(forwards, reference, task, slices, fleet, progress);
}

Metrics evaluate_forward(const Forward& forward, const std::optional<Model>& reference,
                         const Task& task, const PlainSlices& slices, Fleet& fleet,
                         Progress& progress) {
  return score({forward}, reference, task, slices, fleet, progress).models.front();
}

}  // namespace bitflock
