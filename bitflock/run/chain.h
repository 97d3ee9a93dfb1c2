#pragma once

#include "bitflock/run/run_journal.h"
#include "bitflock/run/stage.h"

namespace bitflock {

/// The stages of a recipe, one after the other.
class Chain {
 public:
  Chain(Recipe recipe, Inputs::Witness witness, Fleet& fleet, Progress& progress)
      : recipe_(std::move(recipe)),
        fleet_(fleet),
        progress_(progress),
        inputs_(fleet, std::move(witness)) {}

  /// Opens every stage, so that a mistake in the last shows before the first has run. A new run
  /// also `looks_at_images`. `next` is the stage that is to run.
  void plan(bool looks_at_images, std::size_t next = 0);
  /// Once planned, it holds every value that will be used.
  [[nodiscard]] const Recipe& recipe() const { return recipe_; }
  [[nodiscard]] const std::vector<Stage::Extent>& extents() const { return extents_; }

  /// Returns the text for standard output.
  std::string run(RunJournal& journal);
  /// A stage with other settings than the recipe's.
  std::unique_ptr<Stage> open(std::size_t index, const Settings& settings,
                              const std::optional<Handover>& earlier, Progress& progress);

 private:
  Handover run_stage(RunJournal& journal);

  Recipe recipe_;
  Fleet& fleet_;
  Progress& progress_;
  Inputs inputs_;
  std::unique_ptr<Stage> first_;  // planned on its real input, so it need not be opened again
  std::vector<Stage::Extent> extents_;
};

/// What a command that starts a run asks for.
Recipe recipe_of(const Job& job, Fleet& fleet);

// These work in the job's folder, and return the text for standard output.
std::string start_run(const Job& job, const Recipe& recipe, Fleet& fleet, Progress& progress);
std::string resume_run(const Job& job, Fleet& fleet, Progress& progress);

}  // namespace bitflock
