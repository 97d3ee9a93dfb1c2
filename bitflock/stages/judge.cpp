#include "bitflock/stages/judge.h"

#include "bitflock/stages/quantizing.h"
#include "bitflock/tasks/table.h"

namespace bitflock {
namespace {

// docs/quantization.md explains these limits.
constexpr double kGoodDrop = 10;
constexpr double kLeastDecibels = 15;
constexpr double kLeastDecibelsWithMetric = 10;
// Predictions that differ at this distance were ties in the float model.
constexpr double kSureDecibels = 30;

Verdict guard_verdict(const Closeness& closeness) {
  const double missing =
      (closeness.drop ? kLeastDecibelsWithMetric : kLeastDecibels) - closeness.sqnr;
  const double one_sample = 100 / static_cast<double>(closeness.samples);
  const double drop = closeness.sqnr >= kSureDecibels ? 0 : closeness.drop.value_or(0) - one_sample;
  return {missing <= 0 && drop <= kGoodDrop && closeness.excess <= 1,
          missing <= 0 && drop <= kTolerableDrop, -closeness.sqnr, closeness.text(),
          closeness.excess > 0 ? std::optional(closeness.excess) : std::nullopt};
}

}  // namespace

std::int64_t images_to_judge(const StageContext& context) {
  const std::int64_t most = std::min<std::int64_t>(context.settings().integer("quant.images"), 512);
  return std::max<std::int64_t>(24, std::min((1 << 23) / context.work.source.pixels(), most));
}

std::int64_t images_to_hold_out(const StageContext& context, bool for_points) {
  const Samples& all = context.work.data.training;
  return std::max(std::min(images_to_judge(context), all.size() / 5),
                  for_points ? hold_out(all).first.size() : 0);
}

void hold_out_judged(StageContext& context) {
  const Samples all = context.work.data.training;
  const std::int64_t count = context.settings().integer("quant.judge_images");
  if (count >= all.size())
    throw InputError("quant.judge_images={} leaves none of the {} training images", count,
                     all.size());
  const Key key = Key(0).with(Purpose::holdout).with(1);
  std::tie(context.judged, context.work.data.training) = all.draw(count, key);
  if (context.judged.size() == 0) context.judged = all.draw(images_to_judge(context), key).first;
}

void resolve_judging(StageContext& context) {
  Settings& own = context.work.job.settings;
  if (context.bits < 8 && context.work.job.given.contains("quant.guard") &&
      own.boolean("quant.guard"))
    throw InputError(
        "quant.guard has no effect below 8 bits; give quant.max_drop, or leave it out");
  if (context.bits < 8) own.set("quant.guard", "false");
  const std::int64_t count = images_to_hold_out(context, own.has("quant.max_drop"));
  // Also for a later stage to be judged on. A resumed run keeps the images that it began with.
  const bool holds_out = own.has("quant.max_drop") || own.boolean("quant.guard");
  own.fill("quant.judge_images",
           std::to_string(holds_out && !context.work.job.is_resumed ? count : 0));
  hold_out_judged(context);
}

void require_metric_for_max_drop(const Settings& settings) {
  if (settings.has("quant.max_drop") && !task_of(settings).reads_outputs)
    throw InputError(
        "quant.max_drop needs a metric in points, which task distill lacks; 'bitflock inspect "
        "--data' ranks the layers for quant.layers");
}

Judge::Judge(const StageContext& context, bool trains)
    : context_(context),
      trains_(trains),
      max_drop_(context.settings().has("quant.max_drop")
                    ? std::optional(context.settings().real("quant.max_drop"))
                    : std::nullopt),
      is_judged_(max_drop_ || (work_.job.is_final && context.settings().boolean("quant.guard"))),
      holds_out_(context.settings().integer("quant.judge_images") > 0) {
  require_metric_for_max_drop(context.settings());
}

Graph Judge::float_twin() const {
  const Graph& input = context_.input().graph;
  // Codebooks come with their channels in another order than the original's.
  return input.codebooks.empty() && context_.original ? context_.original->graph
                                                      : remove_quantizers(input);
}

Closeness Judge::closeness_of(const Graph& graph, const Model& original) const {
  // Large images are judged by some of their tiles.
  const Samples views = work_.slices(context_.judged).samples;
  const std::int64_t count = std::max(context_.judged.size(), images_to_judge(context_));
  const Samples some = views.draw(count, Key(0).with(Purpose::probe)).first;
  return compare(context_.as_shipped(graph), original, *work_.task, work_.slices(some),
                 context_.fleet);
}

Verdict Judge::verdict_on(const Graph& graph) {
  const Model exact = {float_twin(), context_.input().runtime};
  if (!max_drop_) {
    Verdict verdict = guard_verdict(closeness_of(graph, exact));
    // A raised layer takes many times as long there, which only a rescue is worth.
    if (Target::of(context_.settings()).slow_symmetric_16_bits) {
      verdict.is_good = verdict.is_tolerable;
      verdict.excess.reset();
    }
    return verdict;
  }
  const Model& original = work_.teacher ? *work_.teacher : exact;
  double drop = 0;
  if (context_.judged.labelled()) {
    if (!float_score_) float_score_ = context_.score_on(context_.judged, original);
    drop = *float_score_ - score_of(graph);
  } else if (const std::optional<double> lost = closeness_of(graph, original).drop) {
    drop = *lost;
  } else {
    throw InputError(
        "quant.max_drop needs labels, since the float model finds nothing in the held-out images");
  }
  // Percentages of whole images differ by rounding errors.
  const bool is_within = drop <= *max_drop_ + 1e-9;
  return {is_within, is_within, drop, fmt::format("the drop is {:.2f}", drop)};
}

void Judge::refuse(const Verdict& verdict, std::string_view attempt) const {
  if (max_drop_)
    throw NoGoodResult("quant.max_drop={} cannot be met: {}, {} on {} held-out images; allow more",
                       *max_drop_, attempt, verdict.text, context_.judged.size());
  throw NoGoodResult(
      "the quantized model is too far from its float original: {}, {} on {} training images; try "
      "{}another quant.target, or see 'bitflock inspect --data' and choose quant.layers yourself",
      attempt, verdict.text, context_.judged.size(), trains_ ? "more train.steps or " : "qat or ");
}

Graph Judge::calibrated() {
  if (!is_judged_) return calibrate(work_, nullptr, context_.fleet, context_.progress).graph;
  Judged result = calibrate(work_, std::bind_front(&Judge::verdict_on, this), context_.fleet,
                            context_.progress);
  if (!result.verdict.is_tolerable && !trains_)
    refuse(result.verdict, "with layers raised as far as they go");
  context_.progress.note(fmt::format("calibrated: {} on {} {} images", result.verdict.text,
                                     context_.judged.size(), holds_out_ ? "held-out" : "training"));
  return std::move(result.graph);
}

Graph Judge::better_of(const Graph& trained, const Graph& untrained, bool learnt_labels) {
  if (!work_.job.is_final && !max_drop_) return trained;
  const auto keep_untrained = [&](std::string_view reason) {
    context_.progress.note(fmt::format(
        "note: training {}, so the model from before it is kept; a lower train.lr may help",
        reason));
    return untrained;
  };
  // By what training was to improve.
  bool did_harm = false;
  std::optional<Verdict> after;
  if (learnt_labels) {
    did_harm = score_of(trained) < score_of(untrained);
  } else {
    const Model teacher = context_.reference().value_or(context_.input());
    const Closeness closeness = closeness_of(trained, teacher);
    did_harm = closeness.loss > closeness_of(untrained, teacher).loss;
    if (!max_drop_ && !work_.teacher && trained.codebooks.empty()) after = guard_verdict(closeness);
  }
  if (!is_judged_) return did_harm ? keep_untrained("did harm") : trained;
  if (!after) after = verdict_on(trained);
  if (after->is_tolerable && !did_harm) return trained;
  if (!verdict_on(untrained).is_tolerable) {
    if (after->is_tolerable) return trained;
    refuse(*after, context_.input_is_quantized
                       ? "after training, which raises no layer of a quantized model"
                       : "after training");
  }
  if (did_harm) return keep_untrained("did harm");
  // Labels or another teacher may rightly lead away from the float model.
  return max_drop_ ? keep_untrained("went beyond quant.max_drop") : trained;
}

}  // namespace bitflock
