#include "bitflock/run/training_plan.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "bitflock/tasks/dense/map_recognition.h"

namespace bitflock {
namespace {

struct Defaults {
  const char* rate;
  const char* weight_decay;
};

// By Start.
constexpr std::array<Defaults, 5> kAdamW = {
    {{"0.003", "0.05"}, {"0.0002", "0.05"}, {"0.00002", "0"}, {"0.002", "0"}, {"0.0001", "0"}}};
constexpr std::array<Defaults, 5> kSgd = {
    {{"0.1", "0.0005"}, {"0.003", "0.0005"}, {"0.00001", "0"}, {"0.001", "0"}, {"0.0001", "0"}}};

struct TaskDefaults {
  const char* epochs;
  const char* augment;
  const char* labels;
  const char* adamw_rate = nullptr;  // to fine-tune
};

TaskDefaults defaults_of_task(const Settings& settings) {
  if (settings.text("task") == "detect")
    return {"100", "[mosaic,affine,flip,color]", "boxes in YOLO, COCO, Pascal VOC or xView form",
            "0.002"};
  if (settings.text("task") == "codec") return {"100", "[crop,flip]", ""};
  if (settings.text("task") != "dense") return {"10", "[crop,flip]", "one folder for each class"};
  // Scaling would blur a picture that is to be sharpened, and its target keeps its colours.
  const bool draws =
      std::ranges::count(listed_heads(settings), MapKind::image, &DenseHead::kind) > 0;
  return {"30", draws ? "[crop,flip]" : "[affine,flip,color]",
          "masks or other targets, named as their images", "0.0005"};
}

std::int64_t fill_length(Start start, Settings& settings, std::int64_t steps_per_epoch) {
  if (settings.has("train.steps") && settings.has("train.epochs")) {
    throw InputError("train.steps and train.epochs both set the length of training; give only one");
  }
  if (start == Start::quantized && !settings.has("train.epochs")) {
    settings.fill("train.steps",
                  std::to_string(std::clamp<std::int64_t>(3 * steps_per_epoch, 150, 2000)));
  }
  if (start == Start::codebook && !settings.has("train.epochs")) {
    settings.fill("train.steps",
                  std::to_string(std::clamp<std::int64_t>(8 * steps_per_epoch, 150, 5000)));
  }
  for (const char* key : {"train.steps", "train.epochs"}) {
    if (start < Start::codebook && settings.has(key) && settings.integer(key) == 0)
      throw InputError(
          "setting {} must be at least 1; only codebook and a codec can do without training", key);
  }
  if (settings.has("train.steps")) return settings.integer("train.steps");
  settings.fill("train.epochs", defaults_of_task(settings).epochs);
  return settings.integer("train.epochs") * steps_per_epoch;
}

double fill_teacher_share(Start start, Settings& settings, const Samples& samples) {
  const bool has_teacher = start == Start::quantized || start == Start::codebook ||
                           settings.has("train.teacher") || settings.text("task") == "distill";
  settings.fill("train.distill", has_teacher ? "1" : "0");
  const double share = settings.real("train.distill");
  if (share < 1 && !samples.labelled() && start != Start::codec) {
    throw InputError(
        "training with train.distill={} needs labels, and {}; use {}, or train.distill=1", share,
        settings.text("task") == "distill" ? "task distill reads none"
                                           : "the training images have none",
        defaults_of_task(settings).labels);
  }
  return share;
}

void fill_for_task(Start start, Settings& settings, const Samples& samples) {
  const bool detects = settings.text("task") == "detect";
  const TaskDefaults defaults = defaults_of_task(settings);
  if (defaults.adamw_rate != nullptr && start == Start::pretrained &&
      settings.text("train.optimizer") == "adamw")
    settings.fill("train.lr", defaults.adamw_rate);
  settings.fill("data.augment", defaults.augment);
  settings.fill("train.layerwise", detects ? "1" : "0");
  settings.fill("train.average", detects && start < Start::quantized ? "0.999" : "0");
  if (Augmentation::of(settings).mosaic && settings.text("task") == "classify")
    throw InputError("data.augment has mosaic, which would mix the classes of task classify");
  if (Augmentation::of(settings).mosaic && (samples.maps() != nullptr || start == Start::codec))
    throw InputError("data.augment has mosaic, which task {} does not take", settings.text("task"));
  if (start == Start::codec) settings.fill("train.clip", "1");
  if (settings.text("train.sampling") == "balanced" && !samples.has_objects())
    throw InputError("train.sampling=balanced needs a detector and labelled boxes");
}

bool needs_patience(const Settings& settings) {
  return settings.text("train.schedule") == "plateau" || settings.has("train.stop_patience");
}

Judging judging_for(Settings& settings, std::int64_t steps_per_epoch) {
  Judging judging{.keeps_best = settings.text("train.keep") == "best"};
  if (needs_patience(settings)) settings.fill("train.judge_steps", std::to_string(steps_per_epoch));
  if (settings.has("train.judge_steps")) judging.every = settings.integer("train.judge_steps");
  if (settings.text("train.schedule") == "plateau")
    judging.cut_patience = settings.integer("train.patience");
  if (settings.has("train.stop_patience"))
    judging.stop_patience = settings.integer("train.stop_patience");
  return judging;
}

}  // namespace

bool needs_judge(const Settings& settings) {
  return settings.text("train.keep") == "best" || needs_patience(settings);
}

void fill_rate_for_bits(Settings& settings, int bits) {
  constexpr std::array kRates = {"0.002", "0.002", "0.001", "0.0005", "0.0002", "0.00005"};
  if (bits < 8 && settings.text("train.optimizer") == "adamw")
    settings.fill("train.lr", kRates.at(std::max(bits, 2) - 2));
}

Training plan_training(Start start, Settings& settings, const Samples& samples,
                       const Preprocessing& how) {
  fill_for_task(start, settings, samples);
  const Defaults& defaults = (settings.text("train.optimizer") == "adamw" ? kAdamW : kSgd)
                                 .at(static_cast<std::size_t>(start));
  settings.fill("train.lr", defaults.rate);
  settings.fill("train.weight_decay", defaults.weight_decay);
  const Key key = Key(settings.integer("seed")).with(static_cast<std::int64_t>(start));
  TrainingBatches batches{samples,
                          how,
                          Augmentation::of(settings),
                          key,
                          settings.integer("train.batch"),
                          settings.integer("train.slice")};
  const double teacher_share = fill_teacher_share(start, settings, samples);
  const std::int64_t steps = fill_length(start, settings, batches.steps_per_epoch());
  const bool repeats_images = steps > batches.steps_per_epoch();
  batches.samples =
      samples.quickened(how, repeats_images ? settings.integer("data.cache") << 20U : 0);
  if (settings.text("train.sampling") == "balanced")
    batches.balance = std::make_shared<ClassBalance>(samples);
  // The last steps show images as the model will meet them.
  constexpr double kMosaicShare = 0.85;
  batches.mosaic_steps = std::llround(std::ceil(kMosaicShare * static_cast<double>(steps)));
  batches.feeds_keys = start == Start::codec;
  return {.teacher_share = teacher_share,
          .layerwise = settings.real("train.layerwise"),
          // An average of quantized weights would break their target's rules.
          .average = start == Start::quantized ? 0 : settings.real("train.average"),
          .head_weights = samples.maps() != nullptr && teacher_share < 1
                              ? settings.list<double>("dense.weights")
                              : std::vector<double>{},
          .adapts_heads = settings.text("dense.weighting") == "adapted",
          .batches = batches,
          .optimizer = OptimizerOptions::of(settings),
          .schedule = Schedule::of(settings, steps),
          .fresh_statistics = start == Start::scratch,
          .clip = settings.has("train.clip") ? settings.real("train.clip") : 0,
          .judging = judging_for(settings, batches.steps_per_epoch())};
}

}  // namespace bitflock
