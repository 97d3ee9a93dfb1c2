#pragma once

#include <functional>
#include <optional>

#include "bitflock/run/recipe.h"
#include "bitflock/run/run_folder.h"
#include "bitflock/train/loop.h"

namespace bitflock {

/// What one stage leaves to the next.
struct Handover {
  Graph graph;
  std::int64_t size_bytes = 0;    // of its file
  std::optional<Graph> original;  // in float, if the graph is compressed
  bool quantized = false;
  std::optional<int> bits;  // of a stand-in, which has no quantizers to show them
};

/// How far a run has come, kept in its folder. All workers make the same calls, and one writes.
class RunJournal : public Journal {
 public:
  RunJournal(const Job& job, Fleet& fleet, Progress& progress);

  // Before the run is under way. None of these changes a run that the folder holds.

  /// Whether an earlier attempt of this very command has begun the run.
  bool was_begun_by_this_command();
  /// Refuses a folder that a new run may not have.
  void claim(const Recipe& recipe);
  bool is_finished();
  /// Takes up the newest checkpoint. Returns the recipe, with what the job may change in it.
  Recipe reopen();
  /// An Inputs::Witness. A reopened run refuses an input that has changed.
  void witness(const std::string& name, const Facts& facts);

  /// `recipe` has its settings resolved.
  void start(Recipe recipe);

  /// The index of the stage that is to run.
  [[nodiscard]] std::size_t stage() const { return outcomes_.size() - 1; }
  [[nodiscard]] std::optional<Handover> handover() const;
  /// The stage's, to be filled in.
  Outcome& outcome() { return outcomes_.back(); }
  /// The graph that `make` gives, or gave before the run was resumed.
  Graph remember(const std::string& name, const std::function<Graph()>& make);
  /// Gives the files that go beside a model with this stem, by their endings.
  using Companions = std::function<std::map<std::string, std::string>(const std::string& stem)>;
  void write_model(const std::string& bytes, const Companions& companions);
  void next_stage(const Handover& handover);
  /// Ends the last stage. Returns the text for standard output.
  std::string finish();
  /// For a run that ends with this exit status before its time.
  void abandon(int status) const;

  void log(const StepRecord& record) override;
  [[nodiscard]] bool checkpoint_due(std::int64_t step) const override;
  void save_training(State state) override;
  State take_saved_training() override;

 private:
  [[nodiscard]] const Settings& settings() const { return recipe_.stages[stage()].settings; }
  [[nodiscard]] fs::path model_path(std::size_t stage) const;
  void lock(bool make);
  void share_checkpoint();
  void save(State training = {});
  void write_summary(std::string_view status) const;

  const Job& job_;
  Fleet& fleet_;
  Progress& progress_;
  RunFolder folder_;
  Recipe recipe_;
  bool reopened_ = false;
  bool started_ = false;
  State kept_;                     // the parts of every checkpoint of this stage
  State saved_training_;           // until the loop takes it
  std::vector<Outcome> outcomes_;  // the last is that of the stage under way
  Names input_digests_;
  State input_facts_;  // until they are written
  std::size_t inputs_seen_ = 0;
  double next_checkpoint_time_ = 0;
};

/// The status in summary.json of a run that ended with this exit status before its time.
std::string_view status_after(int exit_status);

}  // namespace bitflock
