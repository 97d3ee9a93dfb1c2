#include "bitflock/workspace/label_trial.h"

#include <numeric>

#include "bitflock/passes/passes.h"
#include "bitflock/train/sweep.h"

namespace bitflock {

namespace {

using Numbers = std::vector<double>;

// bfloat16 halves a large model's time, and rounds far less than what is compared here differs.
Runtime quick_runtime(const SourceModel& source) {
  constexpr std::int64_t kLarge = 160L * 160;
  Runtime runtime = source.model.runtime;
  if (source.pixels() >= kLarge && runtime.has_bfloat16()) runtime.precision = at::kBFloat16;
  return runtime;
}

// The one at which the showings' misfits add up to the least.
std::size_t best_temperature(std::initializer_list<const Showing*> showings) {
  Numbers sums;
  for (const Showing* showing : showings) {
    for (const Numbers& row : showing->misfits) {
      sums.resize(row.size());
      std::ranges::transform(sums, row, sums.begin(), std::plus());
    }
  }
  return std::ranges::min_element(sums) - sums.begin();
}

Numbers gains_over(const Showing& other, std::size_t theirs, const Showing& own, std::size_t ours) {
  Numbers gains;
  for (const Numbers& row : own.misfits)
    gains.push_back(other.misfits[gains.size()][theirs] - row[ours]);
  return gains;
}

double standard_errors_above_zero(const Numbers& values) {
  const auto count = static_cast<double>(values.size());
  if (count < 4) return 0;
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 1e-12;
  for (const double value : values) squares += (value - mean) * (value - mean);
  // Few samples say little of their own spread, which Student's t allows for in about this way.
  return mean / std::sqrt(squares / (count - 1) / count) / (1 + 3 / count);
}

}  // namespace

double Showing::loss() const {
  const std::size_t best = best_temperature({this});
  double sum = 0;
  for (const Numbers& row : misfits) sum += row[best];
  return sum;
}

double Showing::lead_over(const Showing& other) const {
  return standard_errors_above_zero(
      gains_over(other, best_temperature({&other}), *this, best_temperature({this})));
}

double Showing::ranked_lead_over(const Showing& other) const {
  const std::size_t shared = best_temperature({this, &other});
  Numbers gains = gains_over(other, shared, *this, shared);
  std::ranges::sort(gains, {}, [](double gain) { return std::abs(gain); });
  for (double rank = 1; double& gain : gains) gain = std::copysign(gain == 0 ? 0 : rank++, gain);
  return standard_errors_above_zero(gains);
}

LabelTrial::LabelTrial(const Workspace& work, Fleet& fleet)
    : work_(work),
      fleet_(fleet),
      model_({fold_batch_norm(work.source.model.graph), quick_runtime(work.source)},
             fleet.threads()) {}

void LabelTrial::extend(Showing& showing, const Samples& samples) const {
  PlainSlices slices = work_.slices(samples);
  if (samples.arrays() == nullptr) slices.how = showing.normalization.applied_to(slices.how);
  // So few samples should still give several threads work.
  slices.slice_size = std::min(slices.slice_size, images_in(1 << 17, 2, 16));
  const Task& task = *work_.task;
  const auto look_at = [&](const Slice& slice) {
    const Tensors outputs = model_(slice.inputs);
    return Json::to_msgpack(
        Json::array({task.tally(outputs, {}, slice), task.misfits(outputs, slice),
                     task.confusions(outputs, slice)}));
  };
  Progress silence;
  sweep_samples(slices, fleet_, silence, "checking the preprocessing",
                [&](const Batch<Slice>& batch) {
                  for (const auto& bytes : fleet_.gather(batch, look_at)) {
                    const Json seen = Json::from_msgpack(bytes);
                    task.add(showing.tally, seen[0].get<Tally>());
                    for (const Json& row : seen[1])
                      showing.misfits.push_back(row.get<std::vector<double>>());
                    for (const Json& label : seen[2])
                      showing.confusions.push_back(label.get<std::int64_t>());
                  }
                });
  showing.images += samples.size();
}

Showing LabelTrial::show(const Normalization& normalization, const Samples& samples) const {
  Showing showing{normalization};
  extend(showing, samples);
  return showing;
}

Normalization LabelTrial::own() const {
  const Preprocessing& how = work_.source.how;
  return {"", how.channels, how.mean, how.deviation};
}

double LabelTrial::score(const Showing& showing) const {
  const Metrics metrics = work_.task->metrics(showing.tally);
  return metrics.empty() ? NAN : metrics.front().second;
}

std::string LabelTrial::metric(const Showing& showing) const {
  const Metrics metrics = work_.task->metrics(showing.tally);
  return metrics.empty() ? "the score" : metrics.front().first;
}

bool LabelTrial::is_near_chance(const Showing& showing) const {
  return score(showing) <= work_.handler().chance(showing.images);
}

std::int64_t LabelTrial::images_in(std::int64_t pixels, std::int64_t least,
                                   std::int64_t most) const {
  return std::clamp(pixels / work_.source.pixels(), least, most);
}

std::pair<Samples, Samples> LabelTrial::draw(const Samples& samples, std::int64_t count) {
  return samples.draw(count, Key(0).with(Purpose::subset).with(1));
}

}  // namespace bitflock
