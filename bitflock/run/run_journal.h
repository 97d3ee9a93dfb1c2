#pragma once

#include "bitflock/run/input_record.h"
#include "bitflock/run/provenance.h"
#include "bitflock/run/recipe.h"
#include "bitflock/run/run_folder.h"

namespace bitflock {

/// Tells people of a run, in its folder. Only one worker calls it.
class Reporter {
 public:
  virtual ~Reporter() = default;
  /// With the folder for events. Those of an earlier command beyond this step no longer hold.
  virtual void begin(const fs::path& folder, std::int64_t step) = 0;
  virtual void add_step(std::int64_t step, const StepRecord& record) = 0;
  virtual void add_scores(std::int64_t step, const Outcome& outcome) = 0;
  virtual void write_findings(const RunFolder& folder, std::int64_t step, const Workspace& work,
                              const Exhibit& exhibit) = 0;
  virtual void write_page(const RunFolder& folder, const Json& summary) = 0;
};

/// How far a run has come, kept in its folder. All workers make the same calls, and one writes.
class RunJournal : public StageJournal {
 public:
  RunJournal(const Job& job, Fleet& fleet, Progress& progress);

  // Before the run is under way. None of these changes a run that the folder holds.

  /// Whether an earlier attempt of this very command has begun the run.
  bool was_begun_by_this_command();
  /// Refuses a folder that a new run may not have.
  void claim(const Recipe& recipe);
  /// If the run is done, writes again what is missing of its model, and returns the text for
  /// standard output. Empty if it must be reopened.
  std::string complete_finished();
  /// Takes up the newest checkpoint. Returns the recipe, with what the job may change in it.
  Recipe reopen();
  [[nodiscard]] bool is_reopened() const { return reopened_; }
  /// For a new run that is to compare with others.
  void expect(ExpectedInputs inputs) { inputs_.expect(std::move(inputs)); }
  /// An Inputs::Witness. It refuses an input that is not as expected, or as when the run began.
  void witness(const std::string& name, const Facts& facts);
  StandIns& stand_ins() { return inputs_.stand_ins(); }

  /// `recipe` has its settings resolved. `skipped` says why images are left out.
  void start(Recipe recipe, const Names& skipped, std::unique_ptr<Reporter> reporter);

  /// The index of the stage that is to run.
  [[nodiscard]] std::size_t stage() const { return outcomes_.size() - 1; }
  [[nodiscard]] std::optional<Handover> handover() const;
  Outcome& outcome() override { return outcomes_.back(); }
  Graph remember(const std::string& name, const std::function<Graph()>& make) override;
  void write_model(const std::string& bytes, const Companions& companions) override;
  void write_best(const std::string& bytes, const Companions& companions,
                  const std::vector<StageChoice>& stages) override;
  void write_findings(const Workspace& work, const Exhibit& exhibit) override;
  void next_stage(const Handover& handover);
  /// Ends the last stage. Returns the text for standard output.
  std::string finish();
  /// For a run that ends before its time. It is no verb.
  void abandon(const std::exception& cause);

  void log(const StepRecord& record) override;
  [[nodiscard]] bool checkpoint_due(std::int64_t step) const override;
  void save_training(State state) override;
  State take_saved_training() override;

 private:
  [[nodiscard]] const Settings& settings() const { return recipe_.stages[stage()].settings; }
  [[nodiscard]] std::int64_t steps_so_far() const;
  void lock(bool make);
  void follow_successor();
  void share_checkpoint();
  void save(State training = {});
  void write_summary(std::string_view status) const;
  void write_report(const Json& summary) const;
  void write_log();
  void save_stand_ins() const;
  /// For what only tells of a run, and is not worth its result.
  void despite_failure(std::string_view loss, const std::function<void()>& work) const;

  const Job& job_;
  Fleet& fleet_;
  Progress& progress_;
  RunFolder folder_;
  Provenance provenance_;
  std::unique_ptr<Reporter> reporter_;
  InputRecord inputs_;
  Recipe recipe_;
  bool reopened_ = false;
  bool started_ = false;
  State kept_;                     // the parts of every checkpoint of this stage
  State saved_training_;           // until the loop takes it
  std::vector<Outcome> outcomes_;  // the last is that of the stage under way
  double next_checkpoint_time_ = 0;
};

/// How many seconds to wait for a folder that another command has locked.
double lock_patience(const Fleet& fleet);

/// The status in summary.json of a run that ended with this exit status before its time.
std::string_view status_after(int exit_status);

}  // namespace bitflock
