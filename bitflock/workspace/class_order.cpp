#include "bitflock/workspace/label_trial.h"

#include <fmt/ranges.h>

namespace bitflock {
namespace {

// For each class, how often the model gave each answer.
using Answers = std::map<std::int64_t, std::map<std::int64_t, std::int64_t>>;

// The classes that have another output to themselves, and that output.
std::map<std::int64_t, std::int64_t> misplaced(const Answers& answers) {
  constexpr std::int64_t kLeastVotes = 3;
  constexpr std::int64_t kLeastInAll = 8;
  std::map<std::int64_t, Ints> claims;  // by output
  for (const auto& [label, counts] : answers) {
    std::int64_t all = 0;
    for (const auto& [answer, count] : counts) all += count;
    for (const auto& [answer, count] : counts) {
      if (2 * count > all && (count >= kLeastVotes || answer == label))
        claims[answer].push_back(label);
    }
  }
  std::map<std::int64_t, std::int64_t> moves;
  std::int64_t votes = 0;
  for (const auto& [answer, labels] : claims) {
    if (labels.size() > 1 || labels[0] == answer) continue;
    moves[labels[0]] = answer;
    votes += answers.at(labels[0]).at(answer);
  }
  // A model that is poor at a class makes one such mistake. Another order makes two at least.
  if (moves.size() < 2 || votes < kLeastInAll) moves.clear();
  return moves;
}

double share_right(const Answers& answers, const std::map<std::int64_t, std::int64_t>& moves) {
  double right = 0;
  double all = 0;
  for (const auto& [label, counts] : answers) {
    for (const auto& [answer, count] : counts) {
      all += static_cast<double>(count);
      if (answer == (moves.contains(label) ? moves.at(label) : label))
        right += static_cast<double>(count);
    }
  }
  return right / all;
}

// The moved classes in their places, and the others around them as they were.
Names reordered(const Names& classes, const std::map<std::int64_t, std::int64_t>& moves) {
  Names order(classes.size());
  for (const auto& [label, place] : moves) order[place] = classes[label];
  for (std::int64_t label = 0; label < std::ssize(classes); ++label) {
    if (!moves.contains(label) && order[label].empty()) order[label] = classes[label];
  }
  for (const std::string& name : classes) {
    if (std::ranges::count(order, name) == 0) *std::ranges::find(order, "") = name;
  }
  return order;
}

}  // namespace

void require_class_order(const Workspace& work, const Normalization& normalization,
                         const LabelTrial& trial, double least_share) {
  constexpr std::int64_t kImagesOfClass = 16;
  constexpr std::int64_t kMany = 20;  // classes
  const Names& classes = work.source.classes;
  const auto& [training, scoring] = work.data;
  const Samples& all =
      training.labelled() && training.size() >= scoring.size() / 8 ? training : scoring;
  if (!work.source.guesses_class_order || classes.size() < 2 || !all.labelled()) return;
  const std::int64_t wanted = kImagesOfClass * std::ssize(classes);
  const std::int64_t most = trial.images_in(1 << 24, 32, 2048);
  // Of very many classes, each would be seen once at best. That shows only a wholly wrong order.
  const bool sees_each = 4 * std::min(most, all.size()) >= wanted;
  const std::int64_t count = sees_each || !all.has_classes() ? std::min(wanted, most) : 16;
  const Samples some = LabelTrial::draw(all, count).first;
  if (all.arrays() == nullptr && work.slices(some).samples.size() > 8 * count) return;
  Showing showing = trial.show(normalization, some);

  Answers answers;
  for (std::size_t i = 0; i < showing.confusions.size(); i += 2)
    ++answers[showing.confusions[i]][showing.confusions[i + 1]];
  constexpr const char* kAdvice =
      "list the classes in the order of the model's outputs in a "
      "classes.txt in the data folder, one a line";
  const auto moves = misplaced(answers);
  if (!moves.empty() && share_right(answers, moves) >= least_share) {
    const Names order = reordered(classes, moves);
    const auto& [label, place] = *moves.begin();
    throw InputError(
        "the model's classes are in another order than the data's: it takes '{}' for class {}, not "
        "{}; {}{}",
        classes[label], place, label, kAdvice,
        std::ssize(order) > kMany
            ? ""
            : fmt::format(". This order scores far better: {}", fmt::join(order, ", ")));
  }
  if (least_share > 0 || std::ssize(classes) <= kMany || !all.has_classes() ||
      !trial.is_near_chance(showing))
    return;
  showing = trial.show(normalization, LabelTrial::draw(all, std::max(count, most / 2)).first);
  if (!trial.is_near_chance(showing)) return;
  throw InputError(
      "with its classes in the order of their names, the model only guesses: {} is {:.1f} on {} "
      "images; {}, or correct data.normalize",
      trial.metric(showing), trial.score(showing), showing.images, kAdvice);
}

}  // namespace bitflock
