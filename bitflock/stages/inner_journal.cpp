#include "bitflock/stages/inner_journal.h"

#include "bitflock/graph/codebooks.h"

namespace bitflock {
namespace {

// No part of a training's state begins like these.
constexpr const char* kOuterPart = "outer/";
constexpr const char* kRemembered = "remembered ";
constexpr const char* kStepsBefore = "outer/steps";

}  // namespace

InnerJournal::InnerJournal(StageJournal& outer, Fleet& fleet)
    : outer_(outer), fleet_(fleet), kept_{{kStepsBefore, "0"}} {
  for (auto& [name, bytes] : outer.take_saved_training())
    (name.starts_with(kOuterPart) ? kept_ : saved_)[name] = std::move(bytes);
}

std::int64_t InnerJournal::steps_before() const { return std::stoll(kept_.at(kStepsBefore)); }

void InnerJournal::put(const std::string& name, const Graph& graph) {
  fleet_.unify(name, kept_[kOuterPart + name] = pack_graph(graph));
}

Graph InnerJournal::get(const std::string& name) const {
  return unpack_graph(kept_.at(kOuterPart + name), name);
}

void InnerJournal::end_stage() {
  std::erase_if(kept_, [](const auto& part) {
    return part.first.starts_with(std::string(kOuterPart) + kRemembered);
  });
  kept_[kStepsBefore] = std::to_string(outer_.outcome().steps);
  outcome_ = {};
  saved_.clear();
  save_training({});
}

Graph InnerJournal::remember(const std::string& name, const std::function<Graph()>& make) {
  const std::string own = kRemembered + name;
  if (!kept_.contains(kOuterPart + own)) {
    put(own, make());
    save_training({});
  }
  return get(own);
}

void InnerJournal::log(const StepRecord& record) {
  StepRecord counted_on = record;
  counted_on.step += steps_before();
  counted_on.steps += steps_before();
  outer_.log(counted_on);
}

bool InnerJournal::checkpoint_due(std::int64_t step) const {
  return outer_.checkpoint_due(step == 0 ? 0 : steps_before() + step);
}

void InnerJournal::save_training(State state) {
  state.insert(kept_.begin(), kept_.end());
  outer_.save_training(std::move(state));
}

}  // namespace bitflock
