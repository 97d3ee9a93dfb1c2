#include "bitflock/stages/training_plan.h"

#include "bitflock/codebook/tuning.h"
#include "bitflock/passes/passes.h"
#include "bitflock/tasks/table.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/train/restored_norm.h"

namespace bitflock {
namespace {

bool needs_patience(const Settings& settings) {
  return settings.is("train.schedule", "plateau") || settings.has("train.stop_patience");
}

std::int64_t steps_in_epoch(const StageContext& context) {
  const std::int64_t batch = context.settings().integer("train.batch");
  return (context.training_views.size() + batch - 1) / batch;
}

void fill_length(const TrainingPreset& preset, const TaskDefaults& task, std::int64_t epoch,
                 Settings& settings) {
  if (settings.has("train.steps") && settings.has("train.epochs"))
    throw InputError("train.steps and train.epochs both set the length of training; give only one");
  if (preset.epochs > 0 && !settings.has("train.epochs"))
    settings.fill("train.steps", std::to_string(std::clamp(preset.epochs * epoch,
                                                           preset.least_steps, preset.most_steps)));
  if (!settings.has("train.steps")) settings.fill("train.epochs", task.epochs);
  const char* key = settings.has("train.steps") ? "train.steps" : "train.epochs";
  if (!preset.may_skip && settings.integer(key) == 0)
    throw InputError(
        "setting {} must be at least 1; only codebook, prune and a codec can do without training",
        key);
  if (needs_patience(settings)) settings.fill("train.judge_steps", std::to_string(epoch));
}

void require_fitting_data(const StageContext& context, const TaskDefaults& task) {
  const Settings& settings = context.settings();
  const TaskRow& row = task_of(settings);
  if (task.against_mosaic != nullptr && Augmentation::of(settings).mosaic)
    throw InputError("data.augment has mosaic, which {}", task.against_mosaic);
  if (settings.is("train.sampling", "balanced") && !context.training_views.has_objects())
    throw InputError("train.sampling=balanced needs a detector and labelled boxes");
  if (const double share = settings.real("train.distill");
      share < 1 && !context.training_views.labelled() && !row.is_self_supervised)
    throw InputError(
        "training with train.distill={} needs labels, and {}; use {}, or train.distill=1", share,
        row.reads_outputs ? "the training images have none"
                          : fmt::format("task {} reads none", row.name),
        task.labels);
}

void note_what_is_slow(const StageContext& context, const TrainingPreset& preset,
                       std::int64_t slices) {
  const Runtime& runtime = context.input().runtime;
  for (const std::string key : {"train.precision", "train.gradients"}) {
    const std::string format = context.settings().text(key);
    const bool has_it = format == "int8" ? runtime.has_int8_gradients()
                                         : format == "float32" || runtime.has_bfloat16();
    if (has_it || (key == "train.gradients" && !preset.in_integers)) continue;
    context.progress.note(
        fmt::format("note: {}={} would be no faster on this {}, which uses a wider format", key,
                    format, runtime.device.is_cpu() ? "CPU" : "GPU"));
  }
  if (const std::int64_t idle = context.fleet.idle_threads(slices); idle > 0)
    context.progress.note(
        fmt::format("note: a batch has {} slice(s), which leaves {} {}(s) idle; a smaller "
                    "train.slice or a larger train.batch would use them",
                    slices, idle, runtime.device.is_cpu() ? "thread" : "worker"));
}

Judging judging_of(const Settings& settings) {
  Judging judging{.keeps_best = settings.is("train.keep", "best")};
  if (settings.has("train.judge_steps")) judging.every = settings.integer("train.judge_steps");
  if (settings.is("train.schedule", "plateau"))
    judging.cut_patience = settings.integer("train.patience");
  if (settings.has("train.stop_patience"))
    judging.stop_patience = settings.integer("train.stop_patience");
  return judging;
}

TrainingBatches batches_of(const StageContext& context, const TrainingPreset& preset,
                           std::int64_t steps) {
  // The last steps show images as the model will meet them.
  constexpr double kMosaicShare = 0.85;
  const Settings& settings = context.settings();
  const Samples& samples = context.training_views;
  const Preprocessing& how = context.work.source.how;
  const bool repeats_images = steps > steps_in_epoch(context);
  return {
      samples.quickened(how, repeats_images ? settings.integer("data.cache") << 20U : 0),
      how,
      Augmentation::of(settings),
      Key(settings.integer("seed")).with(preset.stream),
      settings.integer("train.batch"),
      settings.integer("train.slice"),
      settings.is("train.sampling", "balanced") ? std::make_shared<ClassBalance>(samples) : nullptr,
      std::llround(std::ceil(kMosaicShare * static_cast<double>(steps)))};
}

// So seldom that it takes a few percent of the time.
void add_watch(const StageContext& context, const Settle& settle, Training& training) {
  constexpr std::int64_t kMostImages = 200;
  constexpr std::int64_t kMostLooks = 10;
  constexpr std::int64_t kTrainedForEach = 6;
  const Workspace& work = context.work;
  if (!work.handler().defaults().is_watched || training.teacher_share == 1 ||
      !work.data.scoring.labelled())
    return;
  const PlainSlices slices =
      work.slices(work.data.scoring.draw(kMostImages, Key(0).with(Purpose::probe)).first);
  const std::int64_t steps = training.schedule.steps;
  const std::int64_t looks = std::min(kMostLooks, training.batches.images_before(steps) /
                                                      (kTrainedForEach * slices.samples.size()));
  if (looks < 2) return;
  training.watch_every = (steps + looks - 1) / looks;
  training.watch = [&context, settle, slices](const Graph& graph) {
    Progress silence;
    const Scores scores =
        evaluate({context.as_shipped(settle ? settle(graph) : graph)}, std::nullopt,
                 *context.work.task, slices, context.fleet, silence);
    Metrics figures;
    for (const auto& [name, value] : scores.models.front()) {
      if (name.find(kOfClass) == std::string::npos && name != "images")
        figures.emplace_back("val_" + name, value);
    }
    return figures;
  };
}

}  // namespace

void resolve_training(StageContext& context, const TrainingPreset& preset) {
  Workspace& work = context.work;
  Settings& settings = work.job.settings;
  if (settings.is("train.keep", "best") || needs_patience(settings)) {
    std::tie(context.rated, work.data.training) = hold_out(Samples(work.data.training));
    if (context.rated.size() == 0)
      throw InputError(
          "train.keep=best, plateau and train.stop_patience need at least two training images");
  }
  context.training_views = work.slices(work.data.training).samples;

  const TaskDefaults task = work.handler().defaults();
  const TrainingPreset::Rates& rates =
      settings.is("train.optimizer", "adamw") ? preset.adamw : preset.sgd;
  const Runtime& runtime = context.input().runtime;
  // A teacher in bfloat16 can be further off than its int8 student, but not than codebooks.
  const bool may_narrow = runtime.device.is_cpu() ? preset.bfloat16_on_cpu : !preset.in_integers;
  const std::string precision = context.fleet.once(
      [&] { return std::string(may_narrow && runtime.has_bfloat16() ? "bfloat16" : "float32"); });
  const bool has_teacher = preset.distills || work.teacher || !task_of(settings).reads_outputs;
  for (const auto& [key, value] : {std::pair{"train.lr", rates.lr},
                                   {"train.weight_decay", rates.weight_decay},
                                   {"train.precision", precision.c_str()},
                                   {"train.distill", has_teacher ? "1" : "0"},
                                   {"train.average", preset.averages ? task.average : "0"},
                                   {"train.layerwise", task.layerwise},
                                   {"train.clip", task.clip},
                                   {"data.augment", task.augment}}) {
    if (value != nullptr) settings.fill(key, value);
  }
  require_fitting_data(context, task);
  fill_length(preset, task, steps_in_epoch(context), settings);
}

Training plan_training(const StageContext& context, const TrainingPreset& preset,
                       const Model& teacher, const Settle& settle) {
  const Settings& settings = context.settings();
  const std::int64_t steps = settings.has("train.steps")
                                 ? settings.integer("train.steps")
                                 : settings.integer("train.epochs") * steps_in_epoch(context);
  const double share = settings.real("train.distill");
  Training training{.teacher_share = share,
                    .layerwise = settings.real("train.layerwise"),
                    // An average of quantized weights would break their target's rules.
                    .average = preset.in_integers ? 0 : settings.real("train.average"),
                    .head_weights = context.training_views.maps() != nullptr && share < 1
                                        ? settings.list<double>("dense.weights")
                                        : std::vector<double>{},
                    .adapts_heads = settings.is("dense.weighting", "adapted"),
                    .batches = batches_of(context, preset, steps),
                    .optimizer = OptimizerOptions::of(settings),
                    .schedule = Schedule::of(settings, steps),
                    .fresh_statistics = preset.from_scratch,
                    .clip = settings.has("train.clip") ? settings.real("train.clip") : 0,
                    .judging = judging_of(settings)};
  if (share > 0)
    training.teacher = {fold_batch_norm(teacher.graph), for_training(teacher.runtime, settings)};
  note_what_is_slow(context, preset, training.batches.slicing(0).count());
  add_watch(context, settle, training);
  if (context.rated.size() == 0) return training;
  const std::optional<Model> compared = context.rated.labelled() ? std::nullopt : training.teacher;
  training.judge = [&context, compared, settle](const Graph& graph) {
    return context.score_on(context.rated, context.as_shipped(settle ? settle(graph) : graph),
                            compared);
  };
  return training;
}

Runtime for_training(Runtime runtime, const Settings& settings) {
  if (settings.is("train.precision", "bfloat16") && runtime.has_bfloat16())
    runtime.precision = at::kBFloat16;
  return runtime;
}

FloatTrainer::FloatTrainer(const StageContext& context)
    : frozen(context.input().graph, context.settings().list<std::string>("train.freeze"),
             context.work.source.new_weights),
      runtime(for_training(context.input().runtime, context.settings())),
      restores_batch_norm(context.settings().is("train.batch_norm", "restore")),
      context_(context) {
  trainable_weights(context.input().graph, frozen);  // some must be left
}

Graph FloatTrainer::train(const Model& model, Training training, Journal& journal,
                          void (*adjust)(Training&)) const {
  const Workspace& work = context_.work;
  const Graph live = make_batch_norm_live(
      restores_batch_norm ? restore_batch_norm(model, frozen, work.drawn_slices(kMeasuredImages),
                                               context_.fleet, context_.progress)
                          : model.graph,
      [&](const Node& node) { return !frozen.contains(node, node.inputs[1]); });
  training.student = {live, runtime};
  training.trainable = trainable_weights(live, frozen);
  for (Trainable& trainable : training.trainable) {
    if (std::ranges::count(work.source.new_weights, trainable.name) > 0)
      trainable.rate_factor = work.handler().defaults().new_head_rate;
  }
  if (adjust != nullptr) adjust(training);
  Graph trained = bitflock::train(training, *work.task, context_.fleet, context_.progress, journal);
  return restores_batch_norm ? fold_batch_norm(fold_constants(freeze(std::move(trained))))
                             : trained;
}

Graph FloatTrainer::recover(const Graph& graph, const Model& exact, const Training& training,
                            Journal& journal) const {
  constexpr std::int64_t kImages = 64;
  const Workspace& work = context_.work;
  Graph trained = train({graph, exact.runtime}, training, journal, measure_in_own_sizes);
  // Labels or another teacher may rightly lead away from it.
  if (training.teacher_share < 1 || work.teacher ||
      !is_worse(trained, graph, exact, *work.task, work.drawn_slices(kImages), context_.fleet))
    return trained;
  context_.progress.note(
      "warning: fine-tuning did harm, so the model from before it is kept; try a lower train.lr");
  return graph;
}

}  // namespace bitflock
