// Structured pruning: rounds that remove channels, and then distillation.

#include <fmt/ranges.h>

#include "bitflock/prune/choice.h"
#include "bitflock/prune/effects.h"
#include "bitflock/prune/kept.h"
#include "bitflock/stages/judge.h"
#include "bitflock/stages/pruning.h"
#include "bitflock/stages/training_plan.h"
#include "bitflock/train/closeness.h"
#include "bitflock/train/phases.h"

namespace bitflock {
namespace {

// Its rate with AdamW follows from the data, and its epochs are for the share that goes.
constexpr TrainingPreset kPrunePreset{.stream = 4,
                                      .adamw = {nullptr, "0"},
                                      .sgd = {"0.001", "0"},
                                      .epochs = 60,
                                      .most_steps = 5000,
                                      .may_skip = true,
                                      .distills = true};

// Large steps recover more, but also undo what few images of each class cannot teach back.
double recovery_rate(const Workspace& work) {
  constexpr double kHighest = 0.04;
  constexpr double kEnoughImages = 1000;
  constexpr std::int64_t kUnknownClasses = 100;
  const std::int64_t classes = work.source.class_count.value_or(std::ssize(work.source.classes));
  const double each = static_cast<double>(work.data.training.size()) /
                      static_cast<double>(classes > 0 ? classes : kUnknownClasses);
  return kHighest * std::cbrt(std::min(1.0, each / kEnoughImages));
}

void resolve_prune(StageContext& context) {
  context.require_float_input("give the float model, and quantize the result");
  resolve_pruning(context);
  Settings& settings = context.work.job.settings;
  if (settings.has("quant.judge_images")) hold_out_judged(context);
  if (settings.is("train.optimizer", "adamw"))
    settings.fill("train.lr", fmt::format("{:.2g}", recovery_rate(context.work)));
  settings.fill("train.layerwise", context.work.handler().defaults().layerwise_for_pruning);
  // A model that runs image by image would have only one image's statistics.
  settings.fill("train.batch_norm",
                context.input().runtime.batching.all_at_once ? "restore" : "keep");
  TrainingPreset preset = kPrunePreset;
  preset.epochs = std::max<std::int64_t>(
      1, std::llround(static_cast<double>(preset.epochs) * (1 - settings.real("prune.keep"))));
  resolve_training(context, preset);
}

class PruneStage : public Stage {
 public:
  explicit PruneStage(const StageContext& context)
      : context_(context),
        trainer_(context),
        training_(
            plan_training(context, kPrunePreset, context.work.teacher.value_or(context.input()))) {}

  Graph make(StageJournal& journal) override {
    constexpr int kRounds = 8;
    const Graph whole = prunable(context_.input().graph);
    const Sizes sizes = sizes_in(context_, whole);
    const std::int64_t all = journal.outcome().baseline_macs = multiply_adds(whole, sizes);
    const double keep = context_.settings().real("prune.keep");
    const auto budget = [&](int round) {
      return static_cast<std::int64_t>(static_cast<double>(all) *
                                       std::pow(keep, static_cast<double>(round) / kRounds));
    };
    multiple_ = multiple_for(whole, sizes, keep);
    require_room(whole, sizes);
    const std::int64_t steps = training_.schedule.steps;
    Phases phases(whole, steps, context_.fleet, journal);
    for (int round = 1; round <= kRounds; ++round)
      phases.run(0, [&](const Graph& graph) { return pruned(graph, budget(round), round); });
    // The statistics of a slice are noise, which the last steps are better without.
    const std::int64_t last_steps = trainer_.restores_batch_norm ? steps / 5 : 0;
    recover(phases, 0, steps - last_steps);
    recover(phases, steps - last_steps, last_steps);
    Graph result = phases.graph();
    take_kept(result);
    journal.outcome().macs = multiply_adds_in(context_, result);
    try {
      require_alive(context_, result, std::max<std::int64_t>(steps, 1));
    } catch (const Diverged&) {
      if (steps > 0) throw;
      throw NoGoodResult(
          "pruning has ruined the model; raise prune.keep or prune.images, or let it train");
    }
    require_close(result);
    return result;
  }
  [[nodiscard]] const Training* training() const override { return &training_; }

 private:
  // Runtimes keep float maps in blocks of 16 channels, so a narrower block saves nothing and may
  // cost a change of layout. But such steps need room, and matter less for tiny images.
  [[nodiscard]] std::int64_t multiple_for(const Graph& graph, const Sizes& sizes,
                                          double keep) const {
    constexpr std::int64_t kBlock = 16;
    constexpr std::int64_t kTinyImage = std::int64_t{64} * 64;
    if (context_.settings().has("prune.multiple"))
      return context_.settings().integer("prune.multiple");
    const double room = work_.source.pixels() > kTinyImage ? 0.9 : 0.5;
    return least_share(graph, sizes, kBlock) <= room * keep ? kBlock : 0;
  }

  void require_room(const Graph& graph, const Sizes& sizes) const {
    const Couplings couplings = Couplings::of(graph, sizes);
    std::map<std::string, std::string> first_of_kind;
    for (const Node* node : couplings.obstacles) first_of_kind.emplace(node->op, node->label());
    Names kinds;
    for (const auto& [op, label] : first_of_kind)
      kinds.push_back(fmt::format("{} '{}'", op, label));
    if (!kinds.empty())
      context_.progress.note(
          fmt::format("note: channels stay whole at {} node(s) that they cannot be followed "
                      "through, such as {}",
                      couplings.obstacles.size(), fmt::join(kinds, ", ")));
    if (const double least = least_share(graph, sizes, multiple_);
        least > context_.settings().real("prune.keep"))
      throw InputError(
          "prune.keep={} is out of reach: without all channels that can go, {:.2f} of the "
          "multiply-adds remain",
          context_.settings().spelled("prune.keep"), std::ceil(100 * least) / 100);
  }

  [[nodiscard]] Graph pruned(Graph graph, std::int64_t budget, int round) const {
    const KeptChannels kept = take_kept(graph);
    Model model{graph, context_.input().runtime};
    const Sizes sizes = sizes_in(context_, graph);
    if (multiply_adds(graph, sizes) <= budget) return with_kept(graph, kept);
    const Couplings couplings = Couplings::of(model.graph, sizes);
    // Other images in each round, so that their chance errors do not add up.
    const PlainSlices slices = work_.slices(
        context_.training_views
            .draw(context_.settings().integer("prune.images"),
                  Key(context_.settings().integer("seed")).with(Purpose::probe).with(round))
            .first);
    std::vector<Moments> moments;
    std::vector<double> effects(couplings.units);
    if (!couplings.readers.empty()) {
      moments = input_moments(model, couplings, slices, context_.fleet, context_.progress);
      effects = unit_effects(model, sizes, couplings, moments, *work_.task, slices, context_.fleet,
                             context_.progress);
    }
    const std::vector<bool> gone =
        choose_units(model.graph, sizes, couplings, effects, budget, multiple_).gone;
    model.graph.initializers =
        refitted(model.graph, couplings, moments, gone, context_.fleet.threads()).initializers;
    return with_kept(without_units(model.graph, sizes, couplings, gone),
                     narrowed(kept, couplings, sizes, gone));
  }

  void recover(Phases& phases, std::int64_t first_step, std::int64_t steps) const {
    constexpr double kLastRate = 0.05;  // as a share
    if (steps == 0) return;
    FloatTrainer trainer = trainer_;
    Training training = training_;
    training.schedule = Schedule::of(context_.settings(), steps);
    if (first_step > 0) {
      trainer.restores_batch_norm = false;
      training.schedule.peak *= kLastRate;
      training.batches.key = training.batches.key.with(first_step);
      training.batches.mosaic_steps -= first_step;
    }
    phases.run(steps, [&](Graph graph) {
      const KeptChannels kept = take_kept(graph);
      // Another teacher's channels need not be the input's.
      if (!work_.teacher) training.kept = kept;
      return with_kept(trainer.recover(graph, context_.input(), training, phases), kept);
    });
  }

  // With labels or another teacher, it may rightly differ from the whole model.
  void require_close(const Graph& graph) const {
    constexpr std::int64_t kImages = 64;
    if (!work_.job.is_final || work_.job.dry_run || training_.teacher_share < 1 || work_.teacher)
      return;
    const Closeness closeness = compare(context_.as_shipped(graph), context_.input(), *work_.task,
                                        work_.drawn_slices(kImages), context_.fleet);
    if (closeness.drop.value_or(0) > kTolerableDrop)
      throw NoGoodResult(
          "the pruned model is too far from the whole one: {} on training images; raise prune.keep "
          "or train.epochs",
          closeness.text());
  }

  const StageContext& context_;
  const Workspace& work_ = context_.work;
  FloatTrainer trainer_;
  Training training_;
  std::int64_t multiple_ = 0;
};

}  // namespace

StageRow prune_row() {
  return {.name = "prune",
          .role = {.compresses = true},
          .resolve = resolve_prune,
          .plan = plan_as<PruneStage>,
          .efforts = {pruning_effort()},
          .topics = "running scoring training float-training pruning one-width",
          .help = "Remove channels for speed, then recover by distillation",
          .example = "model.onnx --data images --out run prune.keep=0.7",
          .usual = {{"prune.keep=0.7", "The share of the multiply-adds that remains (0.5)"},
                    {"train.epochs=30", "Length of the recovery; 0 skips it"}}};
}

}  // namespace bitflock
