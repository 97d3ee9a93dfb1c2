// The part of Stage that keeps a bad result from being handed over.

#include <cmath>

#include "bitflock/codec/layout.h"
#include "bitflock/run/quantizing.h"
#include "bitflock/run/stage.h"
#include "bitflock/train/closeness.h"
#include "bitflock/train/evaluate.h"

namespace bitflock {
namespace {

// docs/quantization.md explains these limits.
constexpr double kGoodDrop = 10;
constexpr double kTolerableDrop = 33;
constexpr double kLeastDecibels = 15;
constexpr double kLeastDecibelsWithMetric = 10;
// Predictions that differ at this distance were ties in the float model.
constexpr double kSureDecibels = 30;

Verdict guard_verdict(const Closeness& closeness) {
  const double missing =
      (closeness.drop ? kLeastDecibelsWithMetric : kLeastDecibels) - closeness.sqnr;
  const double one_sample = 100 / static_cast<double>(closeness.samples);
  const double drop = closeness.sqnr >= kSureDecibels ? 0 : closeness.drop.value_or(0) - one_sample;
  return {missing <= 0 && drop <= kGoodDrop, missing <= 0 && drop <= kTolerableDrop,
          -closeness.sqnr, closeness.text()};
}

}  // namespace

std::int64_t Stage::judged_count() const {
  const std::int64_t most = std::min<std::int64_t>(settings().integer("quant.images"), 512);
  return std::max<std::int64_t>(24, std::min((1 << 23) / work_.subject.pixels(), most));
}

bool Stage::is_judged() const {
  return settings().has("quant.max_drop") ||
         (work_.job.is_final && settings().boolean("quant.guard"));
}

void Stage::plan_judging() {
  Settings& own = work_.job.settings;
  if (bits_ < 8) own.set("quant.guard", "false");
  const Samples all = work_.data.training;
  std::int64_t count = std::min(judged_count(), all.size() / 5);
  if (own.has("quant.max_drop")) count = std::max(count, hold_out(all).first.size());
  // Also for a later stage to be judged on. A resumed run keeps the images that it began with.
  const bool holds_out = own.has("quant.max_drop") || own.boolean("quant.guard");
  own.fill("quant.judge_images", std::to_string(holds_out && !work_.job.is_resumed ? count : 0));
  if (own.integer("quant.judge_images") >= all.size())
    throw InputError("quant.judge_images={} leaves none of the {} training images",
                     own.integer("quant.judge_images"), all.size());
  const Key key = Key(0).with(Purpose::holdout).with(1);
  std::tie(judged_, work_.data.training) = all.draw(own.integer("quant.judge_images"), key);
  if (judged_.size() == 0) judged_ = all.draw(judged_count(), key).first;
}

Closeness Stage::closeness_of(const Graph& graph, const Model& original) const {
  // Large images are judged by some of their tiles.
  const Samples views = work_.subject.views_of(judged_, settings());
  const Samples some =
      views.draw(std::max(judged_.size(), judged_count()), Key(0).with(Purpose::probe)).first;
  return compare(as_shipped(file_of(graph)), original, *work_.task, work_.slices(some), fleet_);
}

double Stage::score_on_judged(const Model& model) const {
  Progress silence;
  return evaluate({model}, std::nullopt, *work_.task, work_.slices(judged_), fleet_, silence)
      .models[0]
      .front()
      .second;
}

Verdict Stage::verdict_on(const Graph& graph) {
  // No precision would win back what an earlier stage's codebooks have lost.
  const Model exact = {exact_twin().value_or(input().graph), input().runtime};
  if (!settings().has("quant.max_drop")) return guard_verdict(closeness_of(graph, exact));
  const Model& original = work_.teacher ? *work_.teacher : exact;
  double drop = 0;
  if (judged_.labelled()) {
    if (!float_score_) float_score_ = score_on_judged(original);
    drop = *float_score_ - score_on_judged(as_shipped(file_of(graph)));
  } else if (const std::optional<double> lost = closeness_of(graph, original).drop) {
    drop = *lost;
  } else {
    throw InputError(
        "quant.max_drop needs labels, since the float model finds nothing in the held-out images");
  }
  // Percentages of whole images differ by rounding errors.
  const bool is_within = drop <= settings().real("quant.max_drop") + 1e-9;
  return {is_within, is_within, drop, fmt::format("the drop is {:.2f}", drop)};
}

void Stage::refuse_result(const Verdict& verdict, std::string_view attempt) const {
  if (settings().has("quant.max_drop")) {
    throw NoGoodResult("quant.max_drop={} cannot be met: {}, {} on {} held-out images; allow more",
                       settings().real("quant.max_drop"), attempt, verdict.text, judged_.size());
  }
  throw NoGoodResult(
      "the quantized model is too far from its float original: {}, {} on {} training images; try "
      "{}another quant.target, or see 'bitflock inspect --data' and choose quant.layers yourself",
      attempt, verdict.text, judged_.size(), name() == "qat" ? "more train.steps or " : "qat or ");
}

Graph Stage::calibrated() {
  if (!is_judged()) return calibrate(work_, nullptr, fleet_, progress_).graph;
  Judged result = calibrate(work_, std::bind_front(&Stage::verdict_on, this), fleet_, progress_);
  // Training may yet win it back.
  if (!result.verdict.is_tolerable && name() != "qat")
    refuse_result(result.verdict, "with layers raised as far as they go");
  progress_.note(
      fmt::format("calibrated: {} on {} {} images", result.verdict.text, judged_.size(),
                  settings().integer("quant.judge_images") > 0 ? "held-out" : "training"));
  return std::move(result.graph);
}

Graph Stage::better_of(const Graph& trained, const Graph& untrained) {
  const bool has_limit = settings().has("quant.max_drop");
  if (!work_.job.is_final && !has_limit) return trained;
  const auto keep_untrained = [&](std::string_view reason) {
    progress_.note(fmt::format(
        "note: training {}, so the model from before it is kept; a lower train.lr may help",
        reason));
    return untrained;
  };
  // By what training was to improve.
  bool did_harm = false;
  std::optional<Verdict> after;
  if (training_ && training_->teacher_share < 1) {
    did_harm = score_on_judged(as_shipped(file_of(trained))) <
               score_on_judged(as_shipped(file_of(untrained)));
  } else {
    const Model teacher = reference().value_or(input());
    const Closeness closeness = closeness_of(trained, teacher);
    did_harm = closeness.loss > closeness_of(untrained, teacher).loss;
    if (!has_limit && !work_.teacher && trained.codebooks.empty()) after = guard_verdict(closeness);
  }
  if (!is_judged()) return did_harm ? keep_untrained("did harm") : trained;
  if (!after) after = verdict_on(trained);
  if (after->is_tolerable && !did_harm) return trained;
  if (!verdict_on(untrained).is_tolerable) {
    if (after->is_tolerable) return trained;
    refuse_result(*after, input_is_quantized_
                              ? "after training, which raises no layer of a quantized model"
                              : "after training");
  }
  if (did_harm) return keep_untrained("did harm");
  // Labels or another teacher may rightly lead away from the float model.
  return has_limit ? keep_untrained("went beyond quant.max_drop") : trained;
}

Vitals Stage::vitals(const Model& model) const {
  // Whole images, of which the metrics are.
  const std::int64_t count = std::clamp<std::int64_t>(judged_count() / 2, 8, 64);
  const Samples some = work_.data.training.draw(count, Key(0).with(Purpose::probe)).first;
  const bool is_tiled = work_.slices(some).samples.size() > 8 * count;
  return vitals_of(model, *work_.task, work_.slices(is_tiled ? some.draw(1, Key(0)).first : some),
                   fleet_);
}

void Stage::require_alive(const Model& trained) const {
  constexpr double kExplosion = 1e4;
  constexpr std::int64_t kTimeToLearn = 100;  // steps
  const Vitals after = vitals(trained);
  const Vitals before = vitals(input());
  if (std::isfinite(before.size) && !std::isfinite(after.size))
    throw Diverged("training has diverged: the model's outputs are infinite or NaN");
  const bool has_had_time = training_ && training_->schedule.steps >= kTimeToLearn;
  // A new model's running statistics are wild at first.
  if (after.size > kExplosion * std::max(1.0, before.size) && (has_had_time || !starts_untrained()))
    throw Diverged(
        fmt::format("training has diverged: the model's outputs have grown from {:.3g} to {:.3g}",
                    before.size, after.size));
  if (!work_.job.is_final || is_codec(trained.graph)) return;
  if (before.varies && !after.varies)
    throw Diverged("training has collapsed: the model gives the same output for all images");
  if (name() != "train") return;
  if (after.gives_one_class && has_had_time)
    throw Diverged("training has collapsed: the model gives all images the same class");
  if (!before.score || !after.score) return;
  const double chance =
      work_.subject.chance(std::min<std::int64_t>(64, work_.data.training.size()));
  constexpr double kCompetent = 20;  // points above chance
  if (*before.score >= chance + kCompetent &&
      *after.score <= chance + (*before.score - chance) / 10)
    throw Diverged(
        fmt::format("training has collapsed: on training images, the score fell from "
                    "{:.1f} to {:.1f}",
                    *before.score, *after.score));
}

}  // namespace bitflock
