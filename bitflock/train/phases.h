#pragma once

#include "bitflock/train/loop.h"

namespace bitflock {

/// Work on a graph in phases, which can be resumed between any two, and inside those that train.
/// It is their journal, and counts their steps on.
class Phases : public Journal {
 public:
  /// `steps` are those of all phases.
  Phases(Graph start, std::int64_t steps, Fleet& fleet, Journal& journal);

  /// The next phase, unless it was done before the run was resumed. It trains for so many `steps`.
  void run(std::int64_t steps, const std::function<Graph(Graph)>& work);
  [[nodiscard]] const Graph& graph() const { return graph_; }

  void log(const StepRecord& record) override;
  [[nodiscard]] bool checkpoint_due(std::int64_t step) const override;
  void save_training(State state) override;
  State take_saved_training() override;

 private:
  Graph graph_;  // as the phase under way found it
  std::int64_t steps_;
  Fleet& fleet_;
  Journal& journal_;
  State saved_;
  std::int64_t done_ = 0;
  std::int64_t passed_ = 0;
  std::int64_t steps_before_ = 0;
};

}  // namespace bitflock
