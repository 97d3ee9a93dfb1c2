// The commands that turn one model into another.

#include "bitflock/graph/onnx_file.h"
#include "bitflock/passes/passes.h"
#include "bitflock/quant/calibrate.h"
#include "bitflock/quant/qat.h"
#include "bitflock/run/commands.h"
#include "bitflock/run/run_folder.h"
#include "bitflock/run/training_plan.h"
#include "bitflock/run/workspace.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/train/sweep.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

// A new head starts from nothing, and must learn faster than the layers that it sits on.
constexpr double kNewHeadRate = 10;

// What the stages share: from checking the input to scoring the output.
class Run {
 public:
  Run(const Job& job, Fleet& fleet, Progress& progress)
      : fleet_(fleet),
        progress_(progress),
        folder_(job, fleet),
        work_(Workspace::open(job, true, fleet, progress)) {}

  std::string train_in_float() {
    require_float_input("'bitflock qat' trains it further");
    const bool from_zoo = work_.job.model.starts_with(kZooPrefix);
    Training training =
        plan(from_zoo ? Start::scratch : Start::pretrained, work_.teacher.value_or(input()));
    if (training.teacher && !work_.teacher && (from_zoo || !work_.new_weights.empty())) {
      throw InputError(
          "an untrained model cannot teach itself; give train.teacher, or train.distill=0");
    }
    const FrozenLayers frozen(input().graph, settings().list<std::string>("train.freeze"),
                              work_.new_weights);
    const Graph live = make_batch_norm_live(
        input().graph, [&](const Node& node) { return !frozen.contains(node, node.inputs[1]); });
    training.student = {live, input().runtime};
    training.trainable = trainable_weights(live, frozen);
    for (Trainable& trainable : training.trainable) {
      if (std::ranges::count(work_.new_weights, trainable.name) > 0)
        trainable.rate_factor = kNewHeadRate;
    }
    start_training(training);
    return finish(run_training(training), std::nullopt);
  }

  std::string calibrate_only() {
    require_float_input("give the float model");
    start();
    return finish(calibrated(), work_.teacher.value_or(input()));
  }

  std::string train_quantized() {
    const bool calibrate_first = !is_quantized(input().graph);
    Model original = work_.teacher.value_or(input());
    if (!calibrate_first && !work_.teacher) {
      original.graph = remove_quantizers(input().graph);
      progress_.note(
          "note: the model is quantized already, so its teacher is itself in float; the original, "
          "as train.teacher, is a better one");
    }
    Training training = plan(Start::quantized, original);
    const FrozenLayers frozen(input().graph, settings().list<std::string>("train.freeze"));
    start_training(training);
    training.student = {calibrate_first ? calibrated() : input().graph, input().runtime};
    training.trainable = qat_trainables(training.student.graph, frozen,
                                        {training.optimizer.adamw, training.schedule.peak,
                                         settings().boolean("quant.avoid_saturation")});
    return finish(run_training(training), original);
  }

 private:
  Settings& settings() { return work_.job.settings; }
  [[nodiscard]] const Model& input() const { return work_.subject.model; }

  void require_float_input(std::string_view advice) const {
    if (is_quantized(input().graph))
      throw InputError("model '{}' is quantized already; {}", work_.job.model, advice);
  }

  Graph calibrated() {
    const Key key = Key(settings().integer("seed")).with(Purpose::subset);
    const Samples samples = work_.data.training.draw(settings().integer("quant.images"), key).first;
    return calibrate(input(), work_.slices(samples), CalibrationOptions::of(settings()), fleet_,
                     progress_);
  }

  // Only frozen files are scored: this is the model that a reader of `bytes` gets.
  [[nodiscard]] Model as_shipped(const std::string& bytes) const {
    const std::string name = folder_.model_path();
    return {import_graph(parse_onnx(bytes, name), name), input().runtime};
  }

  Training plan(Start from, const Model& teacher) {
    Samples judged;
    if (settings().text("train.keep") == "best") {
      std::tie(judged, work_.data.training) = hold_out(Samples(work_.data.training));
      if (judged.size() == 0)
        throw InputError("train.keep=best needs at least two training images");
    }
    Training training = plan_training(from, settings(), work_.data.training, work_.subject.how);
    if (training.teacher_share > 0)
      training.teacher = {fold_batch_norm(teacher.graph), teacher.runtime};
    if (judged.size() == 0) return training;
    const std::optional<Model> reference = judged.labelled() ? std::nullopt : training.teacher;
    training.judge = [this, judged, reference](const Graph& graph) {
      Progress silence;
      const Model model = as_shipped(serialize_onnx(freeze(graph)));
      return evaluate({model}, reference, *work_.task, work_.slices(judged), fleet_, silence)
          .models[0]
          .front()
          .second;
    };
    return training;
  }

  void check_images(const Samples& samples, std::string_view activity) {
    sweep_samples(work_.slices(samples), fleet_, progress_, activity,
                  [&](const Batch<Slice>& batch) {
                    fleet_.gather(batch, [](const Slice&) { return std::string(); });
                  });
  }

  // A damaged image is better found now than after the work. A large training set would delay
  // the start too much, and shows its faults within one epoch anyway.
  void start() {
    constexpr std::int64_t kQuicklyChecked = 1000;
    if (work_.data.training.size() <= kQuicklyChecked)
      check_images(work_.data.training, "checking training images");
    check_images(work_.data.scoring, "checking images to score");
    folder_.start(work_.job);
  }

  void start_training(const Training& training) {
    const std::int64_t slices = training.batches.slicing(0).count();
    if (fleet_.idle_lanes(slices) > 0) {
      progress_.note(
          fmt::format("note: a batch has {} slice(s), which leaves {} thread(s) idle; a smaller "
                      "train.slice or a larger "
                      "train.batch would use them",
                      slices, fleet_.idle_lanes(slices)));
    }
    start();
  }

  Graph run_training(const Training& training) {
    outcome_.steps = training.schedule.steps;
    Trained trained = train(training, *work_.task, fleet_, progress_,
                            [&](const StepRecord& record) { folder_.log(record, outcome_.steps); });
    outcome_.images_per_second = trained.images_per_second;
    return std::move(trained.graph);
  }

  std::string finish(Graph graph, const std::optional<Model>& original) {
    write_metadata(graph, settings(), work_.subject.classes);
    const std::string bytes = serialize_onnx(freeze(std::move(graph)));
    folder_.write_model(bytes);
    outcome_.size_bytes = std::ssize(bytes);
    outcome_.baseline_size_bytes = work_.size_bytes;
    if (work_.data.scoring.size() > 0) {
      const bool input_is_original = original && !work_.teacher && !is_quantized(input().graph);
      std::vector<Model> models = {as_shipped(bytes)};
      if (!input_is_original) models.push_back(input());
      const Scores scores = evaluate(models, original, *work_.task,
                                     work_.slices(work_.data.scoring), fleet_, progress_);
      outcome_.metrics = scores.models.front();
      outcome_.baseline = input_is_original ? scores.reference : scores.models.back();
    }
    folder_.finish(outcome_);
    return fmt::format("{}wrote {}\n", before_and_after_table(outcome_),
                       folder_.model_path().string());
  }

  Fleet& fleet_;
  Progress& progress_;
  RunFolder folder_;
  Workspace work_;
  Outcome outcome_;
};

}  // namespace

std::string run_train(const Job& job, Fleet& fleet, Progress& progress) {
  return Run(job, fleet, progress).train_in_float();
}

std::string run_calibrate(const Job& job, Fleet& fleet, Progress& progress) {
  return Run(job, fleet, progress).calibrate_only();
}

std::string run_qat(const Job& job, Fleet& fleet, Progress& progress) {
  return Run(job, fleet, progress).train_quantized();
}

}  // namespace bitflock
