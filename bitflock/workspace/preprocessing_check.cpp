#include "bitflock/workspace/label_trial.h"

#include "bitflock/exec/flow.h"

namespace bitflock {
namespace {

using Kind = Basis::Kind;

constexpr double kBeyondDoubt = 90;  // points

std::vector<Normalization> alternatives_to(const SourceModel& source, const Normalization& own) {
  const bool gray = own.channels == "gray";
  std::vector<Normalization> all = usual_normalizations(gray ? Names{"gray"} : Names{"rgb", "bgr"});
  const bool takes_bytes = main_input(source.model.graph).type == at::kByte;
  const auto is_own = [&](const Normalization& other) {
    const Preprocessing how = other.applied_to(source.how);
    return std::tie(how.channels, how.mean, how.deviation) ==
           std::tie(own.channels, own.mean, own.deviation);
  };
  if (!gray && std::ranges::none_of(all, is_own)) {
    all.push_back({"",
                   own.channels == "rgb" ? "bgr" : "rgb",
                   {own.mean.rbegin(), own.mean.rend()},
                   {own.deviation.rbegin(), own.deviation.rend()}});
  }
  std::erase_if(all, [&](const Normalization& other) {
    return is_own(other) || (takes_bytes && other.name != "raw");
  });
  return all;
}

std::string figure_of(const Showing& own, const LabelTrial& trial) {
  return fmt::format("{} is {:.1f} on {} images", trial.metric(own), trial.score(own), own.images);
}

void name_better(const SourceModel& source, const Showing& own, const Showing& other,
                 const LabelTrial& trial, Progress& progress) {
  std::string words = other.normalization.words();
  if (source.how.channels == "bgr" && words.find("channels") == std::string::npos)
    words += " data.channels=" + other.normalization.channels;
  const std::string doubt = fmt::format("looks wrong: {}, but {:.1f} with {}",
                                        figure_of(own, trial), trial.score(other), words);
  // Whoever gives only a normalization has not chosen the order.
  const bool is_unchosen_order =
      !source.has_stated_order && other.normalization.channels != source.how.channels &&
      (!source.class_count || 2 * trial.score(other) > 100 + source.handler->chance(own.images));
  const bool is_users = source.basis.kind == Kind::settings || source.basis.kind == Kind::own_file;
  if ((!is_users || is_unchosen_order) && other.lead_over(own) >= 2)
    throw InputError("the preprocessing, chosen {}, {}; add the settings that are right{}",
                     source.basis.why, doubt,
                     is_users ? ", or data.channels=" + source.how.channels + " to insist" : "");
  progress.note("warning: the preprocessing " + doubt);
}

// Returns whether it has found one.
bool look_for_better(const Workspace& work, const Samples& all, bool must_know_classes,
                     const LabelTrial& trial, Progress& progress) {
  constexpr std::int64_t kLeastClassified = 16;
  const SourceModel& source = work.source;
  // A few images pick the likeliest other way, and more decide.
  const std::int64_t count = trial.images_in(1 << 20, all.has_classes() ? kLeastClassified : 4, 64);
  const Samples few = LabelTrial::draw(all, count).first;
  const Samples more = LabelTrial::draw(all, 4 * count).first;
  if (all.has_classes() ? few.size() < kLeastClassified
                        : work.slices(few).samples.size() > 8 * count)
    return false;
  const Showing glance = trial.show(trial.own(), few);
  double best = trial.score(glance);
  const bool guesses = must_know_classes && trial.is_near_chance(glance);
  const bool is_stated = source.basis.kind == Kind::own_file || source.basis.kind == Kind::exporter;
  if (std::isnan(best) || best >= kBeyondDoubt || (is_stated && !guesses)) return false;

  std::optional<Normalization> rival;
  for (const Normalization& other : alternatives_to(source, trial.own())) {
    if (const double score = trial.score(trial.show(other, few)); score > best)
      std::tie(rival, best) = std::pair(other, score);
  }
  if (!rival && !guesses) return false;
  const Showing own = trial.show(trial.own(), more);
  const Showing other = rival ? trial.show(*rival, more) : own;
  const double margin =
      all.has_classes() ? 100 / std::sqrt(more.size()) : std::max(3.0, trial.score(own) / 5);
  if (trial.score(other) >= trial.score(own) + margin && !trial.is_near_chance(other)) {
    if (must_know_classes)
      require_class_order(work, trial.own(), trial, (trial.score(other) + margin) / 100);
    name_better(source, own, other, trial, progress);
    return true;
  }
  if (guesses && trial.is_near_chance(own)) {
    progress.note(fmt::format(
        "warning: the model scores near chance: {}, and no usual normalization does much better; "
        "check data.mean, data.std and the order of the classes",
        figure_of(own, trial)));
  }
  return false;
}

}  // namespace

void doubt_preprocessing(const Workspace& work, const Samples& all, bool must_know_classes,
                         Fleet& fleet, Progress& progress) {
  const bool looks =
      all.labelled() && all.arrays() == nullptr && work.source.basis.kind != Kind::labels;
  const bool checks_order = must_know_classes && work.source.guesses_class_order;
  if (!looks && !checks_order) return;
  const LabelTrial trial(work, fleet);
  if (looks && look_for_better(work, all, must_know_classes, trial, progress)) return;
  if (checks_order) require_class_order(work, trial.own(), trial);
}

}  // namespace bitflock
