#include "bitflock/train/loop.h"

#include <ATen/ops/scalar_tensor.h>

#include "bitflock/base/activity.h"
#include "bitflock/base/heap.h"
#include "bitflock/graph/builder.h"
#include "bitflock/train/learner.h"
#include "bitflock/train/tied_codebooks.h"

namespace bitflock {
namespace {

constexpr std::int64_t kJudgements = 8;

void copy_into(const NamedTensors& live, const NamedTensors& saved) {
  for (const auto& [name, tensor] : live) {
    const auto found = saved.find(name);
    if (found == saved.end() || found->second.sizes() != tensor.sizes())
      throw InputError("the checkpoint does not fit the model at '{}'", name);
    tensor.copy_(found->second);
  }
}

class Loop {
 public:
  Loop(const Training& training, const Task& task, Fleet& fleet, Journal& journal)
      : tied_(training),
        training_(tied_.training()),
        fleet_(fleet),
        journal_(journal),
        learner_(training_, task, fleet) {
    if (const State saved = journal.take_saved_training(); !saved.empty()) restore(saved);
  }

  Graph run(Progress& progress) {
    const TrainingBatches& batches = training_.batches;
    const std::int64_t steps = training_.schedule.steps;
    auto stream = fleet_.stream(
        steps, [&](std::int64_t step) { return batches.slicing(step).count(); },
        [&](std::int64_t step, std::int64_t slice) {
          return batches.load(step, slice).to(fleet_.device());
        },
        step_);
    progress.begin("training", batches.images_before(steps), batches.images_before(step_));
    try {
      // A run that was stopped while it was being judged is judged now.
      for (judge_if_due(); step_ < steps && !is_stale();) {
        if (fleet_.stop_signal() != 0) throw Stopped(fleet_.stop_signal());
        const StepRecord record = take_step(stream.next());
        journal_.log(record);
        progress.advance(batches.images_before(step_),
                         fmt::format("step {}/{}, loss {:.4g}", step_, steps, record.loss));
        judge_if_due();
        if (step_ < steps && !is_stale() && journal_.checkpoint_due(step_)) save();
      }
    } catch (const Stopped&) {
      save();
      throw;
    }
    save();
    if (step_ < steps)
      progress.note(fmt::format(
          "note: training ends after step {}, since the held-out images no longer improve", step_));
    return tied_.student_with(best_.empty() ? learner_.weights() : best_);
  }

 private:
  StepRecord take_step(const Batch<Slice>& batch) {
    using Clock = std::chrono::steady_clock;
    const TrainingBatches& batches = training_.batches;
    Metrics figures;
    if (training_.watch && step_ > 0 && step_ % training_.watch_every == 0)
      figures = training_.watch(tied_.student_with(learner_.weights()));
    set_activity(fmt::format("training step {}", step_ + 1));
    const Clock::time_point began = Clock::now();
    const double loss = learner_.step(batch, step_, rate_factor());
    std::ranges::copy(learner_.loss_parts(), std::back_inserter(figures));
    const std::int64_t done = step_++;
    return {step_,
            training_.schedule.steps,
            static_cast<double>(batches.images_before(step_)) /
                static_cast<double>(batches.samples.size()),
            loss,
            training_.schedule.rate(done) * rate_factor(),
            batches.slicing(done).images,
            std::chrono::duration<double>(Clock::now() - began).count(),
            figures};
  }

  [[nodiscard]] double rate_factor() const { return std::pow(0.1, cuts_); }
  [[nodiscard]] bool is_stale() const { return stale_ >= training_.judging.stop_patience; }

  void judge_if_due() {
    const Judging& judging = training_.judging;
    const auto judgements_by = [&](std::int64_t step) {
      return judging.every > 0 ? step / judging.every
                               : step * kJudgements / training_.schedule.steps;
    };
    if (!training_.judge || step_ == judged_step_ ||
        judgements_by(step_) == judgements_by(step_ - 1))
      return;
    learner_.check();
    NamedTensors candidate = learner_.weights();
    const double rating = training_.judge(tied_.student_with(candidate));
    const bool is_first = std::exchange(judged_step_, step_) == 0 && best_.empty();
    stale_ = is_first || rating > best_rating_ ? 0 : stale_ + 1;
    if (stale_ > 0 && stale_ % judging.cut_patience == 0) ++cuts_;
    if (!is_first && !(rating >= best_rating_)) return;
    if (judging.keeps_best) best_ = std::move(candidate);
    best_rating_ = rating;
  }

  // The schedule, the data's order and all random numbers follow from the step.
  void save() {
    if (std::exchange(saved_step_, step_) == step_) return;
    set_activity(fmt::format("saving step {}", step_));
    learner_.check();
    learner_.gather_state();
    return_freed_memory();
    State state = {
        {"best", serialize_tensors(best_)},
        {"position",
         serialize_tensors({{"step", at::scalar_tensor(step_, at::kLong)},
                            {"judging", int_tensor({judged_step_, stale_, cuts_})},
                            {"best rating", at::scalar_tensor(best_rating_, at::kDouble)}})}};
    for (const auto& [group, tensors] : learner_.state()) state[group] = serialize_tensors(tensors);
    bool replaced = false;
    for (auto& [group, bytes] : state)
      replaced |= fleet_.unify(fmt::format("training state ({}) at step {}", group, step_), bytes);
    if (replaced) restore(state);
    journal_.save_training(std::move(state));
  }

  void restore(const State& state) {
    for (const auto& [group, tensors] : learner_.state())
      copy_into(tensors, parse_tensors(state.at(group)));
    best_ = parse_tensors(state.at("best"));
    const NamedTensors position = parse_tensors(state.at("position"));
    saved_step_ = step_ = position.at("step").item<std::int64_t>();
    best_rating_ = position.at("best rating").item<double>();
    if (!position.contains("judging")) return;
    const Ints judging = to_ints(position.at("judging"));
    judged_step_ = judging.at(0);
    stale_ = judging.at(1);
    cuts_ = judging.at(2);
  }

  const TiedCodebooks tied_;
  const Training& training_;
  Fleet& fleet_;
  Journal& journal_;
  Learner learner_;
  std::int64_t step_ = 0;  // steps done
  std::int64_t saved_step_ = 0;
  NamedTensors best_;
  double best_rating_ = 0;
  std::int64_t judged_step_ = 0;
  std::int64_t stale_ = 0;  // ratings since the best
  std::int64_t cuts_ = 0;
};

}  // namespace

Graph train(const Training& training, const Task& task, Fleet& fleet, Progress& progress,
            Journal& journal) {
  set_activity("preparing to train");
  return_freed_memory();
  return Loop(training, task, fleet, journal).run(progress);
}

}  // namespace bitflock
