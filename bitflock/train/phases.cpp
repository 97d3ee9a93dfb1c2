#include "bitflock/train/phases.h"

#include "bitflock/graph/codebooks.h"

namespace bitflock {
namespace {

constexpr const char* kDone = "phases/done";
constexpr const char* kGraph = "phases/model";

}  // namespace

Phases::Phases(Graph start, std::int64_t steps, Fleet& fleet, Journal& journal)
    : graph_(std::move(start)),
      steps_(steps),
      fleet_(fleet),
      journal_(journal),
      saved_(journal.take_saved_training()) {
  if (saved_.empty()) return;
  done_ = std::stoll(saved_.at(kDone));
  graph_ = unpack_graph(saved_.at(kGraph), kGraph);
  saved_.erase(kDone);
  saved_.erase(kGraph);
}

void Phases::run(std::int64_t steps, const std::function<Graph(Graph)>& work) {
  if (passed_++ == done_) {
    try {
      graph_ = work(graph_);
    } catch (const Stopped&) {
      if (steps == 0) save_training({});  // the loop saves for itself
      throw;
    }
    ++done_;
    if (steps == 0 && journal_.checkpoint_due(0)) save_training({});
  }
  steps_before_ += steps;
}

void Phases::log(const StepRecord& record) {
  StepRecord counted_on = record;
  counted_on.step += steps_before_;
  counted_on.steps = steps_;
  journal_.log(counted_on);
}

bool Phases::checkpoint_due(std::int64_t step) const {
  return journal_.checkpoint_due(steps_before_ + step);
}

void Phases::save_training(State state) {
  std::string& bytes = state[kGraph] = pack_graph(graph_);
  if (fleet_.unify("model so far", bytes)) graph_ = unpack_graph(bytes, kGraph);
  state[kDone] = std::to_string(done_);
  journal_.save_training(std::move(state));
}

State Phases::take_saved_training() { return std::exchange(saved_, {}); }

}  // namespace bitflock
