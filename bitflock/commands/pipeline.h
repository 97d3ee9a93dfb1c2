#pragma once

#include "bitflock/run/run_journal.h"
#include "bitflock/stages/planned_stage.h"

namespace bitflock {

/// The stages of a recipe, one after the other.
class Pipeline {
 public:
  /// What a pipeline is for.
  enum class Mode : std::uint8_t { fresh, resumed, dry };

  Pipeline(Recipe recipe, Mode mode, Inputs inputs, Progress& progress,
           Settings::Changes given = {})
      : recipe_(std::move(recipe)),
        given_(std::move(given)),
        mode_(mode),
        fleet_(inputs.fleet()),
        progress_(progress),
        inputs_(std::move(inputs)) {}

  /// Opens every stage, so that a mistake in the last shows before the first has run. A new run
  /// also `looks_at_images`. `next` is the stage that is to run.
  void plan(bool looks_at_images, std::size_t next = 0);
  /// Once planned, it holds every value that will be used.
  [[nodiscard]] const Recipe& recipe() const { return recipe_; }
  [[nodiscard]] const std::vector<PlannedStage::Extent>& extents() const { return extents_; }

  /// Returns the text for standard output.
  std::string run(RunJournal& journal);
  /// A stage with other settings than the recipe's.
  std::unique_ptr<PlannedStage> open(std::size_t index, const Settings& settings,
                                     const std::optional<Handover>& earlier, Progress& progress);

 private:
  Handover run_stage(RunJournal& journal);

  Recipe recipe_;
  Settings::Changes given_;  // on the command line
  Mode mode_;
  Fleet& fleet_;
  Progress& progress_;
  Inputs inputs_;
  std::unique_ptr<PlannedStage>
      first_;  // planned on its real input, so it need not be opened again
  std::vector<PlannedStage::Extent> extents_;
};

/// What a command that starts a run asks for.
Recipe recipe_of(const Job& job, Fleet& fleet);

// These work in the job's folder, and return the text for standard output.
std::string start_run(const Job& job, const Recipe& recipe, Fleet& fleet, Progress& progress,
                      const std::optional<ExpectedInputs>& expected = std::nullopt);
std::string resume_run(const Job& job, Fleet& fleet, Progress& progress);

/// Checks all that the job's runs would, goes through each stage briefly, and writes nothing.
/// Returns what they would cost, as text for standard output.
std::string dry_run(const Job& job, Fleet& fleet, Progress& progress);

// A sweep is a folder of runs that differ in some settings, and take turns on the same workers.

bool is_sweep(const fs::path& folder, Fleet& fleet);
// These return the text for standard output.
std::string start_sweep(const Job& job, Fleet& fleet, Progress& progress);
std::string resume_sweep(const Job& job, Fleet& fleet, Progress& progress);

}  // namespace bitflock
