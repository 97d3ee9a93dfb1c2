#include "bitflock/run/stage.h"

#include "bitflock/codebook/counting.h"
#include "bitflock/codebook/tuning.h"
#include "bitflock/codec/layout.h"
#include "bitflock/graph/onnx_file.h"
#include "bitflock/passes/passes.h"
#include "bitflock/quant/qat.h"
#include "bitflock/quant/tidl_files.h"
#include "bitflock/run/preprocessing_check.h"
#include "bitflock/run/quantizing.h"
#include "bitflock/run/report/findings.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/train/restored_norm.h"
#include "bitflock/train/sweep.h"
#include "bitflock/zoo/darknet.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

// A new head starts from nothing, and must learn faster than the layers that it sits on.
constexpr double kNewHeadRate = 10;
constexpr std::int64_t kMeasuredImages = 128;  // for the statistics of batch normalization

std::optional<ModelFile> file_from(const std::optional<Handover>& earlier) {
  return earlier ? std::optional(ModelFile{earlier->graph, earlier->size_bytes}) : std::nullopt;
}

}  // namespace

Stage::Stage(const Job& job, const std::optional<Handover>& earlier, bool trains, Inputs& inputs,
             Progress& progress)
    : fleet_(inputs.fleet()),
      progress_(progress),
      work_(Workspace::open(job, trains, inputs, progress, file_from(earlier))),
      follows_another_(earlier.has_value()),
      input_is_quantized_(is_quantized(input().graph) || (earlier && earlier->quantized)),
      quantizes_(name() == "calibrate" || name() == "qat" || (earlier && earlier->quantized)),
      inherits_original_(earlier && earlier->original && name() != "train"),
      bits_(earlier && earlier->bits ? *earlier->bits : usual_bits(input().graph, settings())) {
  if (earlier && earlier->original && inherits_original_)
    original_ = work_.subject.counterpart(*earlier->original, "the float model", fleet_);
  if (name() == "eval") {
    work_.require_images_to_score();
  } else if (is_codec(input().graph)) {
    plan_codec();
  } else if (name() == "train") {
    require_float_input("qat trains it further");
    plan_float_training();
  } else if (name() == "codebook") {
    require_float_input("give the float model, and quantize the result");
    plan_codebooks();
  } else {
    if (name() == "calibrate") require_float_input("give the float model");
    plan_calibration();
    if (name() == "qat") plan_quantized_training();
  }
}

void Stage::require_float_input(std::string_view advice) const {
  if (!input_is_quantized_) return;
  if (follows_another_)
    throw InputError("the model is quantized already; put {} before calibrate and qat", name());
  throw InputError("model '{}' is quantized already; {}", work_.job.model, advice);
}

std::optional<Model> Stage::reference() const {
  if (name() == "train") return std::nullopt;
  return work_.teacher ? work_.teacher : original_;
}

Runtime Stage::for_training(Runtime runtime) const {
  if (settings().text("train.precision") == "bfloat16" && runtime.has_bfloat16())
    runtime.precision = at::kBFloat16;
  return runtime;
}

void Stage::note_missing_formats(Start from) const {
  const Runtime& runtime = input().runtime;
  for (const std::string key : {"train.precision", "train.gradients"}) {
    const std::string format = settings().text(key);
    const bool has_it = format == "int8" ? runtime.has_int8_gradients()
                                         : format == "float32" || runtime.has_bfloat16();
    if (has_it || (key == "train.gradients" && from != Start::quantized)) continue;
    progress_.note(
        fmt::format("note: {}={} would be no faster on this {}, which uses a wider format", key,
                    format, runtime.device.is_cpu() ? "CPU" : "GPU"));
  }
}

void Stage::plan_calibration() {
  if (!input_is_quantized_) {
    if (!original_) original_ = input();
    check_precisions(work_);
  } else if (!follows_another_) {
    check_what_stays(work_, progress_);
  }
  plan_judging();
  if (settings().has("quant.max_drop") && settings().text("task") == "distill")
    throw InputError(
        "quant.max_drop needs a metric in points, which task distill lacks; 'bitflock inspect "
        "--data' ranks the layers for quant.layers");
}

bool Stage::starts_untrained() const {
  const auto trained = input().graph.metadata.find(kTrainedLayersKey);
  return (!follows_another_ && work_.job.model.starts_with(kZooPrefix) &&
          !settings().has("zoo.weights")) ||
         (trained != input().graph.metadata.end() && trained->second == "0");
}

void Stage::plan_float_training() {
  const bool from_zoo = starts_untrained();
  Training& training =
      plan(from_zoo ? Start::scratch : Start::pretrained, work_.teacher.value_or(input()));
  if (training.teacher && !work_.teacher && (from_zoo || !work_.new_weights.empty())) {
    throw InputError(
        "an untrained model cannot teach itself; give train.teacher, or train.distill=0");
  }
  // A model that runs image by image would have only one image's statistics.
  const bool lacks_norm = work_.subject.head && !input().graph.uses("BatchNormalization") &&
                          input().runtime.batching.all_at_once;
  work_.job.settings.fill("train.batch_norm", lacks_norm ? "restore" : "keep");
  frozen_.emplace(input().graph, settings().list<std::string>("train.freeze"), work_.new_weights);
  set_float_student(input().graph, *frozen_, training);
}

void Stage::set_float_student(const Graph& graph, const FrozenLayers& frozen,
                              Training& training) const {
  const Graph live = make_batch_norm_live(
      graph, [&](const Node& node) { return !frozen.contains(node, node.inputs[1]); });
  training.student = {live, for_training(input().runtime)};
  training.trainable = trainable_weights(live, frozen);
  for (Trainable& trainable : training.trainable) {
    if (std::ranges::count(work_.new_weights, trainable.name) > 0 && !work_.subject.head)
      trainable.rate_factor = kNewHeadRate;
  }
  if (codebooks_) measure_in_own_sizes(training);
}

Graph Stage::train_in_float(const Model& model, Training& training, const FrozenLayers& frozen,
                            Journal& journal) {
  const bool restores = settings().text("train.batch_norm") == "restore";
  set_float_student(restores
                        ? restore_batch_norm(model, frozen, drawn_slices(work_, kMeasuredImages),
                                             fleet_, progress_)
                        : model.graph,
                    frozen, training);
  Graph trained = train(training, *work_.task, fleet_, progress_, journal);
  return restores ? fold_batch_norm(fold_constants(freeze(std::move(trained)))) : trained;
}

void Stage::plan_quantized_training() {
  // Calibration folds layers away, whose names the user may still give.
  frozen_.emplace(original_.value_or(input()).graph, settings().list<std::string>("train.freeze"));
  if (!original_) {
    original_ = {remove_quantizers(input().graph), input().runtime};
    if (!work_.teacher) {
      progress_.note(
          "note: the model is quantized already, so its teacher is itself in float; the original, "
          "as train.teacher, is a better one");
    }
  }
  Settings& own = work_.job.settings;
  own.fill("quant.freeze_ranges", own.text("quant.batch_norm") == "live" ? "0.6" : "1");
  fill_rate_for_bits(own, bits_);
  plan(Start::quantized, work_.teacher.value_or(*original_));
}

Training& Stage::plan(Start from, const Model& teacher) {
  // A teacher in bfloat16 can be further off than its int8 student, but not than codebooks.
  const Runtime& runtime = input().runtime;
  const bool may_narrow =
      runtime.device.is_cpu() ? from > Start::quantized : from != Start::quantized;
  work_.job.settings.fill("train.precision", fleet_.once([&] {
    return std::string(may_narrow && runtime.has_bfloat16() ? "bfloat16" : "float32");
  }));
  Samples judged;
  if (needs_judge(settings())) {
    std::tie(judged, work_.data.training) = hold_out(Samples(work_.data.training));
    if (judged.size() == 0)
      throw InputError(
          "train.keep=best, plateau and train.stop_patience need at least two training images");
  }
  Training& training = training_.emplace(
      plan_training(from, work_.job.settings,
                    work_.subject.views_of(work_.data.training, settings()), work_.subject.how));
  if (training.teacher_share > 0)
    training.teacher = {fold_batch_norm(teacher.graph), for_training(teacher.runtime)};
  note_missing_formats(from);
  if (const std::int64_t slices = training.batches.slicing(0).count();
      fleet_.idle_lanes(slices) > 0) {
    progress_.note(fmt::format(
        "note: a batch has {} slice(s), which leaves {} {}(s) idle; a smaller train.slice or a "
        "larger train.batch would use them",
        slices, fleet_.idle_lanes(slices), fleet_.device().is_cpu() ? "thread" : "worker"));
  }
  if (judged.size() == 0) return training;
  const std::optional<Model> compared = judged.labelled() ? std::nullopt : training.teacher;
  training.judge = [this, judged, compared](const Graph& graph) {
    Progress silence;
    return evaluate({as_shipped(file_of(settled(graph)))}, compared, *work_.task,
                    work_.slices(judged), fleet_, silence)
        .models[0]
        .front()
        .second;
  };
  return training;
}

Handover Stage::stand_in() const {
  Handover handover{input().graph, work_.size_bytes};
  if (name() != "eval") write_metadata(handover.graph, settings(), work_.subject.classes);
  if (original_) handover.original = original_->graph;
  if (!quantizes_) return handover;
  handover.quantized = true;
  handover.bits = bits_;
  write_target(handover.graph, settings());
  return handover;
}

void Stage::check_images(Progress& progress) {
  const auto check = [&](const Samples& samples, std::string_view activity) {
    sweep_samples(work_.slices(samples), fleet_, progress, activity,
                  [&](const Batch<Slice>& batch) {
                    fleet_.gather(batch, [](const Slice&) { return std::string(); });
                  });
  };
  // A large training set would delay the start too much, and shows its faults within one epoch.
  constexpr std::int64_t kQuicklyChecked = 1000;
  if (!follows_another_ && work_.data.training.size() <= kQuicklyChecked &&
      work_.slices(work_.data.training).samples.size() <= kQuicklyChecked)
    check(work_.data.training, "checking training images");
  check(work_.data.scoring, "checking images to score");
}

void Stage::check_preprocessing(Progress& progress) {
  if (starts_untrained() || !work_.new_weights.empty()) return;
  // A short run that scores nothing is not to be slowed by this.
  constexpr std::int64_t kLongRun = 100;
  const auto& [training, scoring] = work_.data;
  const bool needs_more = !scoring.labelled() || scoring.size() < training.size() / 100;
  doubt_preprocessing(work_, needs_more && extent().steps >= kLongRun ? training : scoring,
                      name() != "train", fleet_, progress);
}

Stage::Extent Stage::extent() const {
  const bool is_resized =
      work_.data.training.arrays() == nullptr && work_.subject.how.resize != "none";
  const Size kept = is_resized ? work_.subject.how.resized() : Size{1024, 1024};  // a guess
  Extent extent{.training_images = work_.slices(work_.data.training).samples.size(),
                .scored_images = work_.data.scoring.size(),
                .image_bytes = 3 * kept.height * kept.width};
  if (!training_) return extent;
  extent.steps = training_->schedule.steps;
  extent.step_images = training_->batches.images_before(extent.steps);
  return extent;
}

std::string Stage::file_of(Graph graph) const {
  write_metadata(graph, settings(), work_.subject.classes);
  return serialize_onnx(freeze(std::move(graph)));
}

// Only frozen files are scored: this is the model that a reader of `bytes` gets.
Model Stage::as_shipped(const std::string& bytes) const {
  const std::string source = "the result of " + name();
  return {import_graph(parse_onnx(bytes, source), source), input().runtime};
}

Model Stage::shipped_input() const {
  return follows_another_ && input_is_quantized_ ? as_shipped(file_of(input().graph)) : input();
}

Graph Stage::quantized_input(StageJournal& journal) {
  if (input_is_quantized_) return input().graph;
  return journal.remember("calibrated model", [&] { return calibrated(); });
}

void Stage::prepare_quantized_student(StageJournal& journal) {
  if (!training_ || !frozen_ || !original_) throw std::logic_error("QAT has not been planned");
  Training& training = *training_;
  const FrozenLayers& frozen = *frozen_;
  const Graph& original = original_->graph;
  const auto share_of_steps = [&](const char* key) {
    return std::llround(settings().real(key) * static_cast<double>(training.schedule.steps));
  };
  training.student = {quantized_input(journal), input().runtime};
  training.trainable =
      qat_trainables(training.student.graph, frozen,
                     {training.optimizer.adamw, training.schedule.peak,
                      QuantOptions::of(settings()), share_of_steps("quant.freeze_ranges")});
  if (settings().text("quant.batch_norm") != "live") return;
  TensorSet normalized;
  for (const Node& node : original.nodes) {
    if (node.op == "BatchNormalization" && !frozen.contains(node, node.inputs[1]))
      normalized.insert(node.outputs[0]);
  }
  live_norm_.emplace(training.student, normalized, QuantOptions::of(settings()).target,
                     drawn_slices(work_, kMeasuredImages), fleet_, progress_);
  if (live_norm_->empty())
    progress_.note("note: the model has no batch normalization after a convolution to keep live");
  training.student.graph = live_norm_->graph();
  training.trainable = live_norm_->trainables(std::move(training.trainable));
  training.norm_steps = share_of_steps("quant.freeze_norm");
}

Graph Stage::settled(const Graph& trained) const {
  if (is_codec(trained)) return learnt_codec(trained);
  if (!quantizes_) return trained;
  return with_safe_codebooks(live_norm_ ? live_norm_->fold(trained) : trained,
                             QuantOptions::of(settings()));
}

Graph Stage::make(StageJournal& journal) {
  if (training_ && is_codec(input().graph)) return train_codec(*training_, journal);
  if (!training_ || !frozen_) return quantized_input(journal);
  Training& training = *training_;
  if (name() == "train") return train_in_float(input(), training, *frozen_, journal);
  if (codebooks_) return make_codebooks(*codebooks_, training, *frozen_, journal);
  prepare_quantized_student(journal);
  const Graph trained = settled(train(training, *work_.task, fleet_, progress_, journal));
  return better_of(trained, quantized_input(journal));
}

std::optional<Graph> Stage::exact_twin() const {
  if (!quantizes_ || !original_) return unclustered_;
  // Codebooks come with their channels in another order than the original's.
  return input().graph.codebooks.empty() ? original_->graph : remove_quantizers(input().graph);
}

void Stage::score(const std::string& bytes, Outcome& outcome) {
  if (is_codec(input().graph)) {
    score_codecs(bytes, outcome);
    return;
  }
  const bool input_is_reference =
      original_ && !work_.teacher && !input_is_quantized_ && !inherits_original_;
  std::vector<Model> models = {as_shipped(bytes)};
  if (!input_is_reference) models.push_back(shipped_input());
  const Scores scores = evaluate(models, reference(), *work_.task, work_.slices(work_.data.scoring),
                                 fleet_, progress_);
  outcome.metrics = scores.models.front();
  outcome.baseline = input_is_reference ? scores.reference : scores.models.back();
}

Handover Stage::run(StageJournal& journal) {
  Handover result = stand_in();
  Outcome& outcome = journal.outcome();
  outcome.baseline_size_bytes = work_.size_bytes;
  if (name() == "eval") {
    outcome.metrics = outcome.baseline =
        work_.score(shipped_input(), reference(), fleet_, progress_);
  } else {
    result.graph = make(journal);
    write_metadata(result.graph, settings(), work_.subject.classes);
    std::string bytes = file_of(result.graph);
    fleet_.unify("model file", bytes);
    const bool was_compared = name() == "qat" && work_.job.is_final;
    if (training_ && training_->schedule.steps > 0 && !was_compared && !work_.job.dry_run)
      require_alive(as_shipped(bytes));
    journal.write_model(bytes, [&](const std::string& stem) {
      const bool wanted = quantizes_ && settings().text("quant.target") == "tidl";
      return wanted ? tidl_files(result.graph, stem, settings()) : State{};
    });
    result.size_bytes = std::ssize(bytes);
    const Graph made = result.graph;
    // A float model goes on as its file would, and a quantized one keeps its unrounded weights.
    if (!quantizes_) result.graph = as_shipped(bytes).graph;
    if (!quantizes_ && !result.graph.codebooks.empty())
      outcome.counted_bytes = counted_bytes(result.graph);
    if (work_.data.scoring.size() > 0) score(bytes, outcome);
    journal.write_findings([&] { return findings_of(work_, made, exact_twin(), fleet_.lanes()); });
  }
  outcome.size_bytes = result.size_bytes;
  return result;
}

}  // namespace bitflock
