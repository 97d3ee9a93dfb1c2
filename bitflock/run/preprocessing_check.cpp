#include "bitflock/run/preprocessing_check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "bitflock/graph/flow.h"
#include "bitflock/passes/passes.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

using Numbers = std::vector<double>;

constexpr double kLevel = 1.0 / 255;
constexpr double kBeyondDoubt = 90;  // points

// For red, green and blue.
const std::vector<std::pair<Numbers, Numbers>>& common_normalizations() {
  static const std::vector<std::pair<Numbers, Numbers>> all = {
      {{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}},  // ImageNet's
      {{0, 0, 0}, {1, 1, 1}},
      {{0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}},
      {{0, 0, 0}, {kLevel, kLevel, kLevel}},
      {{0.485, 0.458, 0.408}, {kLevel, kLevel, kLevel}},  // Caffe's
  };
  return all;
}

std::vector<Preprocessing> alternatives_to(const Preprocessing& own, bool takes_bytes) {
  const auto swapped = [](Preprocessing how) {
    how.channels = how.channels == "rgb" ? "bgr" : "rgb";
    std::ranges::reverse(how.mean);
    std::ranges::reverse(how.deviation);
    return how;
  };
  std::vector<Preprocessing> all;
  const auto add = [&](const Preprocessing& how) {
    const auto is_alike = [&](const Preprocessing& other) {
      return std::tie(how.channels, how.mean, how.deviation) ==
             std::tie(other.channels, other.mean, other.deviation);
    };
    if (!is_alike(own) && std::ranges::none_of(all, is_alike)) all.push_back(how);
  };
  const bool gray = own.channels == "gray";
  if (!gray) add(swapped(own));
  if (takes_bytes) return all;
  for (const auto& [mean, deviation] : common_normalizations()) {
    Preprocessing how = own;
    how.channels = gray ? "gray" : "rgb";
    how.mean = gray ? Numbers{mean[1]} : mean;
    how.deviation = gray ? Numbers{deviation[1]} : deviation;
    add(how);
    if (!gray) add(swapped(how));
  }
  return all;
}

std::string settings_for(const Preprocessing& how) {
  const auto spelled = [](const char* key, const Numbers& values) {
    return std::ranges::count(values, values[0]) == std::ssize(values)
               ? fmt::format("{}={:.8g}", key, values[0])
               : fmt::format("'{}=[{:.8g}]'", key, fmt::join(values, ","));
  };
  return fmt::format("data.channels={} {} {}", how.channels, spelled("data.mean", how.mean),
                     spelled("data.std", how.deviation));
}

// Whether the model's own file says that it takes this.
bool is_stored(const Workspace& work) {
  Settings stored;
  fill_from_metadata(stored, work.subject.model.graph);
  return std::ranges::all_of(std::array{"data.mean", "data.std", "data.channels"}, [&](auto key) {
    return stored.find(key) == work.job.settings.find(key);
  });
}

// The most that guessing scores on so many images.
double chance_of(const Subject& subject, std::int64_t images) {
  if (subject.head) return 1;
  if (!subject.maps.empty())
    return has_classes(subject.maps[0].kind)
               ? 50 / static_cast<double>(subject.maps[0].class_count())
               : 0;
  const double share = 1 / static_cast<double>(subject.class_count.value_or(1));
  return 100 * share +
         std::max(2.0, 200 * std::sqrt(share * (1 - share) / static_cast<double>(images)));
}

class Trial {
 public:
  Trial(const Workspace& work, Fleet& fleet)
      : work_(work),
        fleet_(fleet),
        model_({fold_batch_norm(work.subject.model.graph), work.subject.model.runtime},
               fleet.lanes()) {}

  // The task's main metric.
  [[nodiscard]] Metrics::value_type score(const Preprocessing& how, const Samples& samples) const {
    PlainSlices slices = work_.slices(samples);
    slices.how = how;
    const Task& task = *work_.task;
    Tally total;
    Progress silence;
    sweep_samples(slices, fleet_, silence, "checking the preprocessing",
                  [&](const Batch<Slice>& batch) {
                    for (const Tally& tally : fleet_.gather(batch, [&](const Slice& slice) {
                           return task.tally(model_(slice.inputs), {}, slice);
                         }))
                      task.add(total, tally);
                  });
    const Metrics metrics = task.metrics(total);
    return metrics.empty() ? Metrics::value_type{"", NAN} : metrics.front();
  }

 private:
  const Workspace& work_;
  Fleet& fleet_;
  FixedModel model_;
};

}  // namespace

void doubt_preprocessing(const Workspace& work, const Samples& all, bool must_know_classes,
                         Fleet& fleet, Progress& progress) {
  // A few images pick the likeliest other way, and more decide. Larger ones cost more and, where
  // they hold boxes or masks, say more.
  constexpr std::int64_t kFewPixels = 1 << 20;
  constexpr std::int64_t kLeastClassified = 16;
  const Subject& subject = work.subject;

  if (!all.labelled() || all.arrays() != nullptr) return;
  const std::int64_t count =
      std::clamp<std::int64_t>(kFewPixels / subject.how.height / subject.how.width,
                               all.has_classes() ? kLeastClassified : 4, 64);
  const Key key = Key(0).with(Purpose::subset).with(1);
  const Samples few = all.draw(count, key).first;
  const Samples more = all.draw(4 * count, key).first;
  if (all.has_classes() ? few.size() < kLeastClassified
                        : work.slices(few).samples.size() > 8 * count)
    return;

  const Trial trial(work, fleet);
  const double glance = trial.score(subject.how, few).second;
  const bool guesses = must_know_classes && glance <= chance_of(subject, few.size());
  if (std::isnan(glance) || glance >= kBeyondDoubt || (is_stored(work) && !guesses)) return;
  std::optional<Preprocessing> rival;
  double best = glance;
  for (const Preprocessing& how :
       alternatives_to(subject.how, main_input(subject.model.graph).type == at::kByte)) {
    if (const double score = trial.score(how, few).second; score > best)
      std::tie(rival, best) = std::pair(how, score);
  }
  if (!rival && !guesses) return;

  const auto [metric, own] = trial.score(subject.how, more);
  const double other = rival ? trial.score(*rival, more).second : own;
  const double margin = all.has_classes() ? 100 / std::sqrt(more.size()) : std::max(3.0, own / 5);
  if (rival && other >= own + margin && other > chance_of(subject, more.size())) {
    progress.note(fmt::format(
        "warning: the preprocessing looks wrong: {} is {:.1f} on {} images, but {:.1f} with {}",
        metric, own, more.size(), other, settings_for(*rival)));
  } else if (guesses && own <= chance_of(subject, more.size())) {
    progress.note(fmt::format(
        "warning: the model scores near chance: {} is {:.1f} on {} images, and no common "
        "normalization does much better; check data.mean, data.std and the order of the classes",
        metric, own, more.size()));
  }
}

}  // namespace bitflock
