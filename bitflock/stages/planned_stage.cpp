#include "bitflock/stages/planned_stage.h"

#include "bitflock/codebook/counting.h"
#include "bitflock/stages/pruning.h"
#include "bitflock/stages/quantizing.h"
#include "bitflock/targets/target.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/train/sweep.h"
#include "bitflock/workspace/label_trial.h"

namespace bitflock {
namespace {

StageContext resolved(StageContext context, const StageRow& row) {
  row.resolve(context);
  return context;
}

}  // namespace

PlannedStage::PlannedStage(const Job& job, const std::optional<Handover>& earlier, Inputs& inputs,
                           Progress& progress)
    : row_(stage_named(job.command)),
      context_(resolved(StageContext::open(job, earlier, inputs, progress), row_)),
      quantizes_(row_.quantizes || (earlier && earlier->quantized)),
      stage_(row_.makes_model() ? row_.plan(context_) : nullptr) {}

Handover PlannedStage::stand_in() const {
  Handover handover{context_.input().graph, work_.size_bytes};
  if (stage_) write_metadata(handover.graph, settings(), work_.source.classes);
  if (context_.original) handover.original = context_.original->graph;
  if (!quantizes_) return handover;
  handover.quantized = true;
  handover.bits = context_.bits;
  write_target(handover.graph, settings());
  return handover;
}

void PlannedStage::check_images(Progress& progress) const {
  const auto check = [&](const Samples& samples, std::string_view activity) {
    sweep_samples(work_.slices(samples), context_.fleet, progress, activity,
                  [&](const Batch<Slice>& batch) {
                    context_.fleet.gather(batch, [](const Slice&) { return std::string(); });
                  });
  };
  // A large training set would delay the start too much, and shows its faults within one epoch.
  constexpr std::int64_t kQuicklyChecked = 1000;
  if (!context_.earlier && work_.data.training.size() <= kQuicklyChecked &&
      work_.slices(work_.data.training).samples.size() <= kQuicklyChecked)
    check(work_.data.training, "checking training images");
  check(work_.data.scoring, "checking images to score");
}

void PlannedStage::check_preprocessing(Progress& progress) const {
  if (context_.starts_untrained() || !work_.source.new_weights.empty()) return;
  // A short run that scores nothing is not to be slowed by this.
  constexpr std::int64_t kLongRun = 100;
  const auto& [training, scoring] = work_.data;
  const bool needs_more = !scoring.labelled() || scoring.size() < training.size() / 100;
  doubt_preprocessing(work_, needs_more && extent().steps >= kLongRun ? training : scoring,
                      !row_.role.teaches, context_.fleet, progress);
}

PlannedStage::Extent PlannedStage::extent() const {
  const bool is_resized =
      work_.data.training.arrays() == nullptr && work_.source.how.resize != "none";
  const Size kept = is_resized ? work_.source.how.resized() : Size{1024, 1024};  // a guess
  Extent extent{.training_images = work_.slices(work_.data.training).samples.size(),
                .scored_images = work_.data.scoring.size(),
                .image_bytes = 3 * kept.height * kept.width};
  if (training() == nullptr) return extent;
  extent.repeats = stage_->repeats();
  extent.steps = training()->schedule.steps;
  extent.step_images = training()->batches.images_before(extent.steps);
  return extent;
}

Model PlannedStage::shipped_input() const {
  const Model& input = context_.input();
  return context_.earlier && context_.input_is_quantized ? context_.as_shipped(input.graph) : input;
}

void PlannedStage::score(const Model& result, Outcome& outcome) const {
  if (const auto form = work_.handler().training_form(context_.input().graph, settings())) {
    const auto alone = [&](const Model& model) {
      return work_.handler().score(work_.scoring(model, {}, context_.fleet, context_.progress));
    };
    outcome.metrics = alone(result);
    if (form->is_trained) outcome.baseline = alone(context_.input());
    return;
  }
  const bool input_is_reference = context_.original && !work_.teacher &&
                                  !context_.input_is_quantized && !context_.inherits_original;
  std::vector<Model> models = {result};
  if (!input_is_reference) models.push_back(shipped_input());
  const Scores scores =
      evaluate(models, context_.reference(), *work_.task, work_.slices(work_.data.scoring),
               context_.fleet, context_.progress, 1);
  outcome.metrics = scores.models.front();
  outcome.sampling_errors = scores.sampling_errors;
  outcome.baseline = input_is_reference ? scores.reference : scores.models.back();
}

// The search has never seen these images, and may not choose by them. They can still prove it
// wrong.
void PlannedStage::check_drop(const Outcome& outcome) const {
  if (!settings().has("quant.max_drop") || !work_.data.scoring.labelled() ||
      outcome.metrics.empty())
    return;
  const double drop = outcome.baseline.front().second - outcome.metrics.front().second;
  const double most = settings().real("quant.max_drop") + 1e-9;
  if (drop <= most) return;
  const std::string text = fmt::format(
      "on the scored images the drop is {:.2f}, which is more than the held-out ones showed; a "
      "lower quant.max_drop leaves room for that",
      drop);
  const auto error = std::ranges::find(outcome.sampling_errors, outcome.metrics.front().first,
                                       &Metrics::value_type::first);
  if (error != outcome.sampling_errors.end() && drop - 2 * error->second > most)
    throw NoGoodResult("{}, and best-so-far.onnx is the file that missed it", text);
  context_.progress.note("warning: " + text);
}

PlannedStage::Product PlannedStage::make(StageJournal& journal) {
  Graph made = stage_->make(journal);
  write_metadata(made, settings(), work_.source.classes);
  std::string bytes = context_.file_of(made);
  context_.fleet.unify("model file", bytes);
  // A stage that changes them has counted them itself. A codec takes images of any size.
  const Graph& input = context_.input().graph;
  if (Outcome& outcome = journal.outcome();
      outcome.macs == 0 && !work_.handler().training_form(input, settings()))
    outcome.macs = outcome.baseline_macs =
        multiply_adds_in(context_, is_quantized(input) ? remove_quantizers(input) : input);
  Model shipped = context_.model_in(bytes);
  return {std::move(made), std::move(bytes), std::move(shipped)};
}

StageJournal::Companions PlannedStage::companions_of(const Product& product) const {
  return [this, &product](const std::string& stem) {
    State files;
    if (!quantizes_) return files;
    for (const Writer& writer : Target::of(settings()).writers)
      files[writer.ending] = writer.write(product.working, stem, settings());
    return files;
  };
}

Handover PlannedStage::run(StageJournal& journal) {
  Handover result = stand_in();
  Outcome& outcome = journal.outcome();
  outcome.baseline_size_bytes = work_.size_bytes;
  if (!stage_) {
    outcome.size_bytes = work_.size_bytes;
    outcome.metrics = outcome.baseline = work_.handler().score(
        work_.scoring(shipped_input(), context_.reference(), context_.fleet, context_.progress));
    return result;
  }
  const Product product = make(journal);
  const auto& [made, bytes, shipped] = product;
  journal.write_model(bytes, companions_of(product));
  // A float model goes on as its file would, and a quantized one keeps its unrounded weights.
  result.graph = quantizes_ ? made : shipped.graph;
  if (!quantizes_ && !result.graph.codebooks.empty())
    outcome.counted_bytes = counted_bytes(result.graph);
  if (work_.data.scoring.size() > 0) score(shipped, outcome);
  if (row_.searches) check_drop(outcome);
  const bool is_pruned = outcome.macs < outcome.baseline_macs;
  Latency latency = is_quantized(made) ? expected_latency(work_, made, context_.fleet) : Latency{};
  if (is_pruned && !latency.speedups.empty()) {
    const Latency whole = expected_latency(work_, context_.input().graph, context_.fleet);
    for (std::size_t i = 0; i < latency.speedups.size(); ++i)
      latency.speedups[i].second =
          std::round(100 * whole.milliseconds[i] / latency.milliseconds[i]) / 100;
  }
  outcome.speedups = latency.speedups;
  constexpr double kNoticeable = 1.03;
  if (!latency.speedups.empty() && std::ranges::all_of(latency.speedups, [](const auto& own) {
        return own.second < kNoticeable;
      }))
    context_.progress.note(
        fmt::format("note: in {} this file will be smaller than its original, but not faster",
                    settings().text("quant.target")));
  if (quantizes_ && Target::of(settings()).quantizes_weights_itself)
    context_.progress.note(
        fmt::format("note: the file is no smaller, since {} makes the weights integers itself",
                    settings().text("quant.target")));
  journal.write_findings(work_, {made, stage_->float_twin(), latency.tables, is_pruned});
  outcome.size_bytes = result.size_bytes = std::ssize(bytes);
  return result;
}

}  // namespace bitflock
