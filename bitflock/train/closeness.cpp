#include "bitflock/train/closeness.h"

#include "bitflock/exec/flow.h"
#include "bitflock/passes/passes.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

using Numbers = std::vector<double>;

double power_of(const at::Tensor& values) {
  return values.to(at::kDouble).square().sum().item<double>();
}

// Gives a network's outputs, and the tensors that its losses read.
class Probe {
 public:
  Probe(const Model& model, const Task& task, ThreadPool& threads)
      : Probe(Model{fold_batch_norm(model.graph), model.runtime}, threads, task) {}

  std::pair<Tensors, Tensors> operator()(const Slice& slice) const {
    const Tensors all = model_(slice.inputs);
    return {{all.begin(), all.begin() + std::ssize(outputs_)},
            {all.end() - std::ssize(ends_), all.end()}};
  }

 private:
  Probe(const Model& folded, ThreadPool& threads, const Task& task)
      : outputs_(network_outputs(folded.graph)),
        ends_(task.loss_tensors(folded.graph)),
        model_(folded, threads, wanted()) {}

  [[nodiscard]] Names wanted() const {
    Names names = outputs_;
    if (ends_ != outputs_) names.insert(names.end(), ends_.begin(), ends_.end());
    return names;
  }

  Names outputs_;
  Names ends_;
  FixedModel model_;
};

// Returns each slice's `figures` in turn, and adds what follows them to the task's `tally`.
std::vector<Numbers> measure(
    const PlainSlices& slices, const Task& task, Tally& tally, Fleet& fleet,
    const std::function<std::pair<Numbers, Tally>(const Slice&)>& figures) {
  const auto joined = [&](const Slice& slice) {
    auto [own, counts] = figures(slice);
    counts.insert(counts.end(), own.begin(), own.end());
    counts.push_back(static_cast<double>(own.size()));
    return counts;
  };
  std::vector<Numbers> all;
  Progress silence;
  sweep_samples(slices, fleet, silence, "judging the result", [&](const Batch<Slice>& batch) {
    for (const Numbers& part : fleet.gather(batch, joined)) {
      const auto own = part.end() - 1 - std::llround(part.back());
      all.emplace_back(own, part.end() - 1);
      task.add(tally, {part.begin(), own});
    }
  });
  return all;
}

}  // namespace

std::string Closeness::text() const {
  if (!drop) return fmt::format("its worst output has {:.1f} dB", sqnr);
  return fmt::format("it scores {:.1f} against the float model's predictions, at {:.1f} dB",
                     100 - *drop, sqnr);
}

Closeness compare(const Model& model, const Model& original, const Task& task,
                  const PlainSlices& slices, Fleet& fleet) {
  const Probe own(model, task, fleet.threads());
  const Probe exact(original, task, fleet.threads());
  Tally tally;
  Numbers sums;  // the loss, each part's signal and noise, and each stake's allowance and noise
  std::size_t stake_count = 0;
  for (const Numbers& part : measure(slices, task, tally, fleet, [&](const Slice& slice) {
         const auto [outputs, ends] = own(slice);
         const auto [truths, true_ends] = exact(slice);
         Numbers figures = {task.teacher_loss(ends, true_ends).item<double>()};
         const Tensors parts = task.parts(ends);
         for (std::size_t i = 0; const at::Tensor& signal : task.parts(true_ends))
           figures.insert(figures.end(), {power_of(signal), power_of(parts[i++] - signal)});
         const std::vector<Stake> stakes = task.stakes(ends, true_ends);
         for (std::size_t i = 0; const Stake& stake : task.stakes(true_ends, true_ends))
           figures.insert(figures.end(),
                          {stake.allowance, power_of(stakes[i++].values - stake.values)});
         figures.push_back(static_cast<double>(stakes.size()));
         return std::pair(figures, task.tally(outputs, {}, task.labelled_by(truths, slice)));
       })) {
    stake_count = std::llround(part.back());
    sums.resize(part.size() - 1);
    std::ranges::transform(sums, part, sums.begin(), std::plus());
  }
  constexpr double kBest = 100;
  constexpr double kFloor = 1e-30;
  Closeness closeness{task.shortfall(tally), kBest, std::isnan(sums.at(0)) ? HUGE_VAL : sums[0],
                      slices.samples.size()};
  const std::size_t first_stake = sums.size() - 2 * stake_count;
  for (std::size_t i = first_stake; i < sums.size(); i += 2) {
    if (sums[i] > 0) closeness.excess += std::isnan(sums[i + 1]) ? HUGE_VAL : sums[i + 1] / sums[i];
  }
  for (std::size_t i = 1; i < first_stake; i += 2) {
    // An output that the original itself leaves infinite says nothing.
    if (!std::isfinite(sums[i])) continue;
    const double sqnr = 10 * std::log10((sums[i] + kFloor) / (sums[i + 1] + kFloor));
    closeness.sqnr = std::min(closeness.sqnr, std::isfinite(sqnr) ? sqnr : -kBest);
  }
  return closeness;
}

Vitals vitals_of(const Model& model, const Task& task, const PlainSlices& slices, Fleet& fleet) {
  const FixedModel fixed({fold_batch_norm(model.graph), model.runtime}, fleet.threads());
  enum Place : std::uint8_t { kPower, kValues, kSamples };
  Tally tally;
  double power = 0;
  double values = 0;
  Numbers lengths;  // of each sample's outputs
  std::set<double> labels;
  std::set<double> answers;
  for (const Numbers& part : measure(slices, task, tally, fleet, [&](const Slice& slice) {
         const Tensors outputs = fixed(slice.inputs);
         Numbers figures = {0, 0, static_cast<double>(slice.size())};
         figures.resize(figures.size() + slice.size());
         for (const at::Tensor& output : outputs) {
           figures[kPower] += power_of(output);
           figures[kValues] += static_cast<double>(output.numel());
           if (output.dim() == 0 || output.size(0) != slice.size()) continue;
           for (std::int64_t i = 0; i < slice.size(); ++i)
             figures[kSamples + 1 + i] += power_of(output[i]);
         }
         if (slice.labels.defined()) {
           const Ints pairs = task.confusions(outputs, slice);
           figures.insert(figures.end(), pairs.begin(), pairs.end());
         }
         return std::pair(figures,
                          slices.samples.labelled() ? task.tally(outputs, {}, slice) : Tally{});
       })) {
    power += part[kPower];
    values += part[kValues];
    auto next = part.begin() + kSamples + 1 + std::llround(part[kSamples]);
    lengths.insert(lengths.end(), part.begin() + kSamples + 1, next);
    for (; next != part.end(); next += 2) {
      labels.insert(next[0]);
      answers.insert(next[1]);
    }
  }
  const auto [least, most] = std::ranges::minmax(lengths);
  Vitals vitals{std::sqrt(power / std::max(values, 1.0)), most > least,
                labels.size() > 1 && answers.size() == 1};
  if (const Metrics metrics = tally.empty() ? Metrics{} : task.metrics(tally); !metrics.empty())
    vitals.score = metrics.front().second;
  return vitals;
}

}  // namespace bitflock
