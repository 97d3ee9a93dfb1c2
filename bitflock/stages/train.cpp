// Float training and fine-tuning.

#include "bitflock/stages/judge.h"
#include "bitflock/stages/stage.h"
#include "bitflock/stages/training_plan.h"

namespace bitflock {
namespace {

TrainingPreset float_preset(const StageContext& context) {
  const TaskDefaults task = context.work.handler().defaults();
  if (task.preset) return *task.preset;
  if (context.starts_untrained())
    return {.stream = 0,
            .adamw = {"0.003", "0.05"},
            .sgd = {"0.1", "0.0005"},
            .averages = true,
            .from_scratch = true,
            .bfloat16_on_cpu = task.bfloat16_on_cpu};
  return {.stream = 1,
          .adamw = {task.fine_tuning_rate, "0.05"},
          .sgd = {"0.003", "0.0005"},
          .averages = true,
          .bfloat16_on_cpu = task.bfloat16_on_cpu};
}

void resolve_train(StageContext& context) {
  context.require_float_input("qat trains it further");
  resolve_training(context, float_preset(context));
  Workspace& work = context.work;
  if (work.job.settings.real("train.distill") > 0 && !work.teacher &&
      (context.starts_untrained() || !work.source.new_weights.empty()))
    throw InputError(
        "an untrained model cannot teach itself; give train.teacher, or train.distill=0");
  // A model that runs image by image would have only one image's statistics.
  const Model& model = context.input();
  const bool lacks_norm = work.handler().defaults().restores_batch_norm &&
                          !model.graph.uses("BatchNormalization") &&
                          model.runtime.batching.all_at_once;
  work.job.settings.fill("train.batch_norm", lacks_norm ? "restore" : "keep");
}

class TrainStage : public Stage {
 public:
  explicit TrainStage(const StageContext& context)
      : context_(context),
        form_(context.work.handler().training_form(context.input().graph, context.settings())),
        training_(plan_training(context, float_preset(context),
                                context.work.teacher.value_or(context.input()),
                                form_ ? form_->result : nullptr)) {
    if (!form_) {
      trainer_.emplace(context);
      return;
    }
    if (training_.schedule.steps == 0 && !context.earlier && !form_->is_trained)
      throw InputError("{} has no weights yet, so it needs at least one step of training",
                       context.work.job.model);
    training_.student = {form_->graph, for_training(context.input().runtime, context.settings())};
    training_.trainable = form_->trainable;
    training_.batches.feeds_keys = true;
  }

  Graph make(StageJournal& journal) override {
    Graph graph = context_.input().graph;
    if (trainer_) {
      graph = trainer_->train(context_.input(), training_, journal);
    } else if (form_ && training_.schedule.steps > 0) {
      graph = form_->result(
          train(training_, *context_.work.task, context_.fleet, context_.progress, journal));
    }
    require_alive(context_, graph, training_.schedule.steps);
    return graph;
  }
  [[nodiscard]] const Training* training() const override { return &training_; }

 private:
  const StageContext& context_;
  std::optional<TrainingForm> form_;
  Training training_;
  std::optional<FloatTrainer> trainer_;  // unless the task has such a form
};

}  // namespace

StageRow train_row() {
  return {.name = "train",
          .role = {.teaches = true},
          .resolve = resolve_train,
          .plan = plan_as<TrainStage>,
          .topics = "running scoring training float-training teaching distortion",
          .help = "Train or fine-tune a model in float",
          .example = "zoo:resnet20 --data cifar10 --out run train.epochs=30",
          .usual = {
              {"train.epochs=30", "Length of training (10; more for detectors, masks and codecs)"},
              {"train.lr=0.001", "The peak learning rate"},
              {"train.batch=64", "Images in one step, over all workers"},
              {"train.head=new", "Replace the last layer by one for the data's classes"},
              {"zoo.weights=hf:OWNER/NAME", "Pretrained weights for a built-in model"}}};
}

}  // namespace bitflock
