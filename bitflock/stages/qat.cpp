// Quantization-aware training.

#include <array>

#include "bitflock/quant/live_norm.h"
#include "bitflock/quant/qat.h"
#include "bitflock/stages/judge.h"
#include "bitflock/stages/quantizing.h"
#include "bitflock/stages/training_plan.h"

namespace bitflock {
namespace {

// Few bits leave the weights much further to go.
TrainingPreset qat_preset(int bits) {
  constexpr std::array kRates = {"0.002", "0.001", "0.0005", "0.0002", "0.00005", "0.00002"};
  const char* rate = kRates.at(std::clamp(bits, 3, 8) - 3);
  return {.stream = 2,
          .adamw = {rate, "0"},
          .sgd = {"0.00001", "0"},
          .epochs = 3,
          .least_steps = bits <= 4 ? 1000 : 150,
          .most_steps = 2000,
          .distills = true,
          .in_integers = true};
}

void resolve_qat(StageContext& context) {
  resolve_quantizing(context);
  if (!context.original) {
    context.original = {remove_quantizers(context.input().graph), context.input().runtime};
    if (!context.work.teacher)
      context.progress.note(
          "note: the model is quantized already, so its teacher is itself in float; the original, "
          "as train.teacher, is a better one");
  }
  Settings& settings = context.work.job.settings;
  settings.fill("quant.freeze_ranges", settings.is("quant.batch_norm", "live") ? "0.6" : "1");
  resolve_training(context, qat_preset(context.bits));
}

class QatStage : public Stage {
 public:
  explicit QatStage(const StageContext& context)
      : context_(context),
        original_(context.original.value_or(context.input())),
        judge_(context, true),
        // Calibration folds layers away, whose names the user may still give.
        frozen_(original_.graph, context.settings().list<std::string>("train.freeze")),
        training_(plan_training(context, qat_preset(context.bits),
                                context.work.teacher.value_or(original_),
                                std::bind_front(&QatStage::settled, this))),
        options_{training_.optimizer.adamw, training_.schedule.peak,
                 QuantOptions::of(context.settings()), steps_for("quant.freeze_ranges")} {
    if (context.settings().is("quant.batch_norm", "live"))
      live_steps_ = steps_for("quant.freeze_norm");
  }

  Graph make(StageJournal& journal) override {
    const Graph calibrated =
        context_.input_is_quantized
            ? context_.input().graph
            : journal.remember("calibrated model", [&] { return judge_.calibrated(); });
    training_.student = {calibrated, context_.input().runtime};
    training_.trainable = qat_trainables(calibrated, frozen_, options_);
    if (live_steps_) keep_batch_norm_live(*live_steps_);
    const Graph trained =
        settled(train(training_, *context_.work.task, context_.fleet, context_.progress, journal));
    Graph result = judge_.better_of(trained, calibrated, training_.teacher_share < 1);
    // A final result has been compared with the calibrated model.
    if (!context_.work.job.is_final) require_alive(context_, result, training_.schedule.steps);
    return result;
  }
  [[nodiscard]] const Training* training() const override { return &training_; }
  [[nodiscard]] std::optional<Graph> float_twin() const override { return judge_.float_twin(); }

 private:
  [[nodiscard]] std::int64_t steps_for(const char* share) const {
    return std::llround(context_.settings().real(share) *
                        static_cast<double>(training_.schedule.steps));
  }

  void keep_batch_norm_live(std::int64_t steps) {
    TensorSet normalized;
    for (const Node& node : original_.graph.nodes) {
      if (node.op == "BatchNormalization" && !frozen_.contains(node, node.inputs[1]))
        normalized.insert(node.outputs[0]);
    }
    const LiveNorm& live = live_norm_.emplace(training_.student, normalized, options_.quant.target,
                                              context_.work.drawn_slices(kMeasuredImages),
                                              context_.fleet, context_.progress);
    if (live.empty())
      context_.progress.note(
          "note: the model has no batch normalization after a convolution to keep live");
    training_.student.graph = live.graph();
    training_.trainable = live.trainables(std::move(training_.trainable));
    training_.norm_steps = steps;
  }

  [[nodiscard]] Graph settled(const Graph& trained) const {
    return with_safe_codebooks(live_norm_ ? live_norm_->fold(trained) : trained, options_.quant);
  }

  const StageContext& context_;
  Model original_;
  Judge judge_;
  FrozenLayers frozen_;
  Training training_;
  QatOptions options_;
  std::optional<std::int64_t> live_steps_;  // of batch normalization, unless it is folded
  std::optional<LiveNorm> live_norm_;
};

}  // namespace

StageRow qat_row() {
  return {
      .name = "qat",
      .role = {.compresses = true},
      .resolve = resolve_qat,
      .plan = plan_as<QatStage>,
      .quantizes = true,
      .efforts = calibration_efforts(),
      .topics = "running scoring quantizing training quantized-training",
      .help = "Quantization-aware training (QAT), after calibration if the model is float",
      .example = "model.onnx --data images --out run --workers 2",
      .usual = {
          {"quant.target=openvino", "Or onnxruntime (default), tensorrt, tidl, litert, qnn"},
          {"quant.weight_bits=4", "Bits in a weight (8)"},
          {"train.epochs=5", "Length of training (3, within 150 to 2000 steps; more at 4 bits)"},
          {"train.distill=0.5",
           "The loss's share from the float model; labels give the rest (1)"}}};
}

}  // namespace bitflock
