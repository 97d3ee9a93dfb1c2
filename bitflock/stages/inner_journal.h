#pragma once

#include "bitflock/stages/journal.h"

namespace bitflock {

/// The journal of the stages that another stage runs in turn. All that it holds goes into each of
/// that stage's checkpoints, and their steps are counted on.
class InnerJournal : public StageJournal {
 public:
  InnerJournal(StageJournal& outer, Fleet& fleet);

  /// The outer stage's own graphs, which outlast the inner stages.
  void put(const std::string& name, const Graph& graph);
  [[nodiscard]] Graph get(const std::string& name) const;
  /// Forgets the inner stage that has ended, and saves.
  void end_stage();

  Outcome& outcome() override { return outcome_; }
  Graph remember(const std::string& name, const std::function<Graph()>& make) override;
  void log(const StepRecord& record) override;
  [[nodiscard]] bool checkpoint_due(std::int64_t step) const override;
  void save_training(State state) override;
  State take_saved_training() override { return std::exchange(saved_, {}); }

 private:
  [[nodiscard]] std::int64_t steps_before() const;

  StageJournal& outer_;
  Fleet& fleet_;
  State kept_;
  State saved_;
  Outcome outcome_;
};

}  // namespace bitflock
