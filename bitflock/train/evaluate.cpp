#include "bitflock/train/evaluate.h"

#include <ATen/TensorOperators.h>

#include <array>
#include <numeric>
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
    const Tensors ordered = reference.empty() ? outputs : task.in_order_of(outputs, reference);
    for (std::size_t i = 0; i < reference.size(); ++i) {
      const at::Tensor exact = reference[i].to(at::kDouble);
      signal += exact.square().sum().item<double>();
      noise += (ordered[i].to(at::kDouble) - exact).square().sum().item<double>();
    }
    all.insert(all.end(), {static_cast<double>(slice.images()), signal, noise,
                           static_cast<double>(own.size())});
    all.insert(all.end(), own.begin(), own.end());
  }

  /// Takes what one `append` wrote from the front of `all`, and returns the task's part of it.
  std::span<const double> take(std::span<const double>& all, const Task& task) {
    images += all[0];
    signal += all[1];
    noise += all[2];
    const auto length = static_cast<std::size_t>(all[3]);
    task.add(own, all.subspan(4, length));
    return std::exchange(all, all.subspan(4 + length)).subspan(4, length);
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

// How far each metric's change from one model to another would vary with other images of the same
// kind, by the jackknife: it leaves out one group of images after the other.
class Jackknife {
 public:
  explicit Jackknife(const Task& task) : task_(task) {}

  // A group takes whole images, with all their tiles.
  void add(std::span<const double> one, std::span<const double> other, bool ends_image) {
    constexpr std::size_t kMostGroups = 32;
    const std::size_t group = units_ % kMostGroups;
    if (group == groups_.size()) groups_.emplace_back();
    task_.add(groups_[group][0], one);
    task_.add(groups_[group][1], other);
    units_ += ends_image ? 1 : 0;
  }

  [[nodiscard]] Metrics standard_errors(const Metrics& all) const {
    constexpr std::size_t kLeastGroups = 4;
    if (groups_.size() < kLeastGroups) return {};
    std::map<std::string, std::vector<double>> changes;
    for (const auto& left_out : groups_) {
      std::array<Tally, 2> rest;
      for (const auto& group : groups_) {
        for (std::size_t side = 0; &group != &left_out && side < 2; ++side)
          task_.add(rest.at(side), group.at(side));
      }
      const Metrics before = task_.metrics(rest[1]);
      for (const auto& [name, value] : task_.metrics(rest[0])) {
        const auto found = std::ranges::find(before, name, &Metrics::value_type::first);
        if (found != before.end()) changes[name].push_back(value - found->second);
      }
    }
    Metrics errors;
    const auto count = static_cast<double>(groups_.size());
    for (const auto& [name, value] : all) {
      const std::vector<double>& own = changes[name];
      if (own.size() != groups_.size() || name.find(kOfClass) != std::string::npos) continue;
      const double mean = std::reduce(own.begin(), own.end()) / count;
      double squares = 0;
      for (const double change : own) squares += (change - mean) * (change - mean);
      errors.emplace_back(name, std::sqrt(squares * (count - 1) / count));
    }
    return errors;
  }

 private:
  const Task& task_;
  std::vector<std::array<Tally, 2>> groups_;
  std::size_t units_ = 0;
};

Forward forward_of(const Model& model, ThreadPool& threads) {
  const auto fixed =
      std::make_shared<FixedModel>(Model{fold_batch_norm(model.graph), model.runtime}, threads);
  return [fixed](const Tensors& inputs) { return (*fixed)(inputs); };
}

Scores score(const std::vector<Forward>& models, const std::optional<Model>& reference,
             const Task& task, const PlainSlices& slices, Fleet& fleet, Progress& progress,
             std::optional<std::size_t> baseline = std::nullopt) {
  const Forward original = reference ? forward_of(*reference, fleet.threads()) : nullptr;
  const auto tally_slice = [&](const Slice& slice) {
    Tally tally;
    const Tensors exact = original ? original(slice.inputs) : Tensors{};
    for (const Forward& model : models)
      Account::append(tally, task, model(slice.inputs), exact, slice);
    if (original) Account::append(tally, task, exact, {}, slice);
    tally.push_back(slice.scenes.empty() || slice.scenes.back().view.is_last() ? 1 : 0);
    return tally;
  };
  std::vector<Account> accounts(models.size() + (original ? 1 : 0));
  Jackknife jackknife(task);
  sweep_samples(slices, fleet, progress, "scoring", [&](const Batch<Slice>& batch) {
    for (const Tally& tally : fleet.gather(batch, tally_slice)) {
      std::span<const double> rest = tally;
      std::vector<std::span<const double>> own;
      for (Account& account : accounts) own.push_back(account.take(rest, task));
      if (baseline) jackknife.add(own[0], own.at(*baseline), tally.back() != 0);
    }
  });

  Scores scores;
  for (std::size_t i = 0; i < models.size(); ++i)
    scores.models.push_back(accounts[i].metrics(task, reference.has_value()));
  if (original) scores.reference = accounts.back().metrics(task, false);
  scores.sampling_errors = jackknife.standard_errors(scores.models.front());
  return scores;
}

}  // namespace

Scores evaluate(const std::vector<Model>& models, const std::optional<Model>& reference,
                const Task& task, const PlainSlices& slices, Fleet& fleet, Progress& progress,
                std::optional<std::size_t> baseline) {
  std::vector<Forward> forwards;
  for (const Model& model : models) forwards.push_back(forward_of(model, fleet.threads()));
  return score(forwards, reference, task, slices, fleet, progress, baseline);
}

Metrics evaluate_forward(const Forward& forward, const std::optional<Model>& reference,
                         const Task& task, const PlainSlices& slices, Fleet& fleet,
                         Progress& progress) {
  return score({forward}, reference, task, slices, fleet, progress).models.front();
}

}  // namespace bitflock
