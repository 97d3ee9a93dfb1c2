#include "bitflock/workspace/label_trial.h"

namespace bitflock {
namespace {

// In standard errors. A rival is looked at again and again, so it takes more to drop it early.
constexpr double kClearLead = 2.5;
constexpr double kAmpleLead = 1.8;
constexpr double kLastLead = 1.5;
// In points of the metric.
constexpr double kSlack = 2;
constexpr double kFarBetter = 5;

bool beats(const Showing& own, const Showing& rival, bool is_last_look, const LabelTrial& trial) {
  const Normalization& ours = own.normalization;
  const bool is_usual = ours.words().find("data.channels") == std::string::npos;
  // Gray pictures look the same in either order.
  if (own.misfits == rival.misfits) return ours.name == rival.normalization.name && is_usual;
  // The more images, the less likely it is that the right one trails at all.
  const double ample = std::clamp(kClearLead * std::sqrt(32 / static_cast<double>(own.images)),
                                  kAmpleLead, kClearLead);
  const double usual_lead = is_last_look ? kLastLead : ample;
  const double lead = is_usual ? usual_lead : kClearLead;
  const double points = trial.score(own) - trial.score(rival);
  if (points >= 2 * kFarBetter && own.lead_over(rival) >= kClearLead) return true;
  return points >= -kSlack && own.loss() <= rival.loss() && own.ranked_lead_over(rival) >= lead;
}

std::vector<Normalization> candidates_for(const SourceModel& source) {
  const bool has_one_order = source.has_stated_order || source.how.channels == "gray" ||
                             !source.handler->shows_channel_order();
  return usual_normalizations(has_one_order ? Names{source.how.channels} : Names{"rgb", "bgr"});
}

// Scores all candidates on a few samples, and those that keep up on ever more. Returns the ones
// that are left, the best first.
std::vector<Showing> contest(const std::vector<Normalization>& candidates, const Samples& samples,
                             const LabelTrial& trial) {
  std::vector<Showing> field;
  for (const Normalization& candidate : candidates) field.push_back({candidate});
  Samples rest = LabelTrial::draw(samples, trial.images_in(1 << 25, 128, 1024)).first;
  for (std::int64_t count = trial.images_in(1 << 19, 8, 32); rest.size() > 0 && field.size() > 1;
       count = std::max<std::int64_t>(8, field[0].images / 2)) {
    const auto [some, others] = LabelTrial::draw(rest, count);
    rest = others;
    for (Showing& showing : field) trial.extend(showing, some);
    std::ranges::stable_sort(field, {}, &Showing::loss);
    for (auto rival = field.end(); rival != field.begin();) {
      --rival;
      if (std::ranges::any_of(field, [&](const Showing& other) {
            return &other != &*rival && beats(other, *rival, rest.size() == 0, trial);
          }))
        rival = field.erase(rival);
    }
  }
  return field;
}

// The best of the usual ones may still be wrong. Then one of its neighbours is far better.
bool has_better_neighbour(const Normalization& best, const Samples& samples,
                          const LabelTrial& trial) {
  const Samples some = LabelTrial::draw(samples, trial.images_in(1 << 20, 24, 256)).first;
  const Showing own = trial.show(best, some);
  if (trial.score(own) > 100 - 2 * kFarBetter) return false;
  std::vector<Normalization> neighbours = {{"", best.channels, {0.45}, {0.1}}};
  for (const auto& [shift, factor] : {std::pair{0.25, 1.0}, {-0.25, 1.0}, {0.0, 0.5}, {0.0, 2.0}}) {
    Normalization& moved = neighbours.emplace_back(best);
    for (double& mean : moved.mean) mean += shift;
    for (double& deviation : moved.deviation) deviation *= factor;
  }
  return std::ranges::any_of(neighbours, [&](const Normalization& moved) {
    const Showing rival = trial.show(moved, some);
    return rival.lead_over(own) >= kClearLead &&
           trial.score(rival) >= trial.score(own) + kFarBetter;
  });
}

struct Finding {
  std::optional<Normalization> winner;
  std::string text;
};

Finding try_candidates(const Workspace& work, const Samples& samples, std::string_view kind,
                       const LabelTrial& trial) {
  const std::vector<Showing> left = contest(candidates_for(work.source), samples, trial);
  const Showing& best = left[0];
  const std::string figure = fmt::format("{} is {:.1f} on {} {} images", trial.metric(best),
                                         trial.score(best), best.images, kind);
  if (best.misfits.empty() || trial.is_near_chance(best))
    return {{}, fmt::format("no usual one fits the labels: at best, {}", figure)};
  if (left.size() > 1) {
    return {{},
            fmt::format("{} {} images do not tell '{}' from '{}'", best.images, kind,
                        best.normalization.words(), left[1].normalization.words())};
  }
  if (samples.has_classes() && has_better_neighbour(best.normalization, samples, trial)) {
    return {{},
            fmt::format("another one fits the labels better than '{}', the best of the usual ones",
                        best.normalization.words())};
  }
  return {best.normalization, figure};
}

Finding find_by_labels(const Workspace& work, Fleet& fleet) {
  const auto& [training, scoring] = work.data;
  if (!work.source.new_weights.empty()) return {{}, "labels of other classes cannot show it"};
  if (!training.labelled() && !scoring.labelled())
    return {{}, "there are no labels that it could be tried on"};
  const LabelTrial trial(work, fleet);
  Finding finding{{}, "the training images have no labels to try it on"};
  if (training.labelled()) finding = try_candidates(work, training, "training", trial);
  const bool has_others = scoring.labelled() && work.job.settings.text("eval.split") != "train";
  if (!finding.winner && has_others) {
    const Finding second = try_candidates(work, scoring, "scored", trial);
    if (!work.job.trains) finding = second;
    if (work.job.trains && second.winner)
      finding.text += fmt::format("; the scored images, on which nothing is chosen, point to '{}'",
                                  second.winner->words());
  }
  if (finding.winner) return finding;
  // No normalization fits labels that are numbered wrongly.
  for (const char* name : {"imagenet", "unit", "signed"})
    require_class_order(work, Normalization::named(name, work.source.how.channels), trial, 0.7);
  return finding;
}

}  // namespace

void choose_preprocessing(Workspace& work, Fleet& fleet) {
  Settings& settings = work.job.settings;
  if (settings.has("data.mean") || settings.has("data.std"))
    ask_for_preprocessing(work.source, settings, "");
  const Finding finding = find_by_labels(work, fleet);
  if (!finding.winner) ask_for_preprocessing(work.source, settings, finding.text);
  work.source.adopt(*finding.winner,
                    {Basis::Kind::labels, fmt::format("by the labels, which fit {} best: {}",
                                                      finding.winner->words(), finding.text)},
                    settings);
}

void ask_for_preprocessing(const SourceModel& source, const Settings& settings,
                           const std::string& finding) {
  if (settings.has("data.mean"))
    throw InputError("data.mean is given without data.std; add that, such as data.std=1");
  if (settings.has("data.std"))
    throw InputError("data.std is given without data.mean; add that, such as data.mean=0");
  throw InputError(
      "the model does not say how its input is normalized, and {}; add what it was trained with:\n"
      "  data.normalize=imagenet  ImageNet's mean and deviation, as in torchvision and timm\n"
      "  data.normalize=unit      from 0 to 1\n"
      "  data.normalize=signed    from -1 to 1\n"
      "  data.normalize=raw       from 0 to 255\n"
      "  data.normalize=caffe     from 0 to 255 less ImageNet's mean, blue first\n"
      "  or data.mean and data.std; and data.channels=bgr if it takes blue first{}",
      finding, source.handler->normalization_hint(settings));
}

}  // namespace bitflock
