#pragma once

#include "bitflock/workspace/workspace.h"

namespace bitflock {

/// How well the labels of some samples fit a model that is shown them in one way.
struct Showing {
  Normalization normalization;
  std::int64_t images = 0;
  Tally tally;
  std::vector<std::vector<double>> misfits;  // as the task gives them
  Ints confusions;

  /// The sum of the misfits, at the temperature that suits them best.
  [[nodiscard]] double loss() const;
  /// By how many standard errors that is below another showing's of the same samples.
  [[nodiscard]] double lead_over(const Showing& other) const;
  /// The same by Wilcoxon's signed ranks, at one temperature for both. It needs a quarter of the
  /// samples, since the few that a model gets badly wrong do not drown the rest.
  [[nodiscard]] double ranked_lead_over(const Showing& other) const;
};

/// Tries a workspace's model on labelled samples.
class LabelTrial {
 public:
  LabelTrial(const Workspace& work, Fleet& fleet);

  /// Adds these samples to those that it has been scored on.
  void extend(Showing& showing, const Samples& samples) const;
  [[nodiscard]] Showing show(const Normalization& normalization, const Samples& samples) const;
  /// As the workspace has it.
  [[nodiscard]] Normalization own() const;

  /// The task's main metric and its name.
  [[nodiscard]] double score(const Showing& showing) const;
  [[nodiscard]] std::string metric(const Showing& showing) const;
  /// Whether guessing could have scored as much.
  [[nodiscard]] bool is_near_chance(const Showing& showing) const;

  /// How many images hold so many pixels, within bounds. Large ones cost more and, where they hold
  /// boxes or masks, say more.
  [[nodiscard]] std::int64_t images_in(std::int64_t pixels, std::int64_t least,
                                       std::int64_t most) const;
  /// Some of the samples, always the same, and the rest.
  static std::pair<Samples, Samples> draw(const Samples& samples, std::int64_t count);

 private:
  const Workspace& work_;
  Fleet& fleet_;
  FixedModel model_;
};

// For a model of which nothing says what normalization it takes.

/// Gives the workspace the usual normalization that its labels clearly fit best, or else asks for
/// one. Only a job that `trains` keeps the scored images out of that choice.
void choose_preprocessing(Workspace& work, Fleet& fleet);

/// Throws the error that says which words to add. `finding` is why labels did not decide.
[[noreturn]] void ask_for_preprocessing(const SourceModel& source, const Settings& settings,
                                        const std::string& finding);

/// Scores the model on a few of `all`, if they have labels. If another usual normalization does far
/// better, that is a warning where the user chose this one, and else an error. If the model
/// `must_know_classes`, their order is checked too.
void doubt_preprocessing(const Workspace& work, const Samples& all, bool must_know_classes,
                         Fleet& fleet, Progress& progress);

/// Where only the order of the data's names says which output is which class, this refuses an
/// order that the model's answers contradict, and names the one that they show. A
/// wrong normalization can swap classes too, so that one must get `least_share` of them right.
void require_class_order(const Workspace& work, const Normalization& normalization,
                         const LabelTrial& trial, double least_share = 0);

}  // namespace bitflock
