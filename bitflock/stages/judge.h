#pragma once

#include "bitflock/quant/mixed_precision.h"
#include "bitflock/stages/context.h"
#include "bitflock/train/closeness.h"

namespace bitflock {

/// The most points that a written model may lose against its original's predictions.
inline constexpr double kTolerableDrop = 33;

/// How many images a result is judged on, at most.
std::int64_t images_to_judge(const StageContext& context);

/// The default of `quant.judge_images`. A drop in points takes more of them.
std::int64_t images_to_hold_out(const StageContext& context, bool for_points);
/// Takes the `quant.judge_images` out of the training images: the same ones in every stage.
void hold_out_judged(StageContext& context);
/// Both, for a stage that quantizes.
void resolve_judging(StageContext& context);
void require_metric_for_max_drop(const Settings& settings);

/// Keeps a bad quantized model from being handed over: by `quant.max_drop`, or else `quant.guard`.
class Judge {
 public:
  /// `trains` says whether training follows, which may win back what calibration loses.
  Judge(const StageContext& context, bool trains);

  /// The stage's float input, calibrated, with as few layers raised as will do.
  Graph calibrated();
  /// The result of QAT: the calibrated model, if training has done harm.
  Graph better_of(const Graph& trained, const Graph& untrained, bool learnt_labels);
  /// No precision would win back what an earlier stage's codebooks have lost, so it has them too.
  [[nodiscard]] Graph float_twin() const;

 private:
  [[nodiscard]] Closeness closeness_of(const Graph& graph, const Model& original) const;
  [[nodiscard]] double score_of(const Graph& graph) const {
    return context_.score_on(context_.judged, context_.as_shipped(graph));
  }
  Verdict verdict_on(const Graph& graph);
  [[noreturn]] void refuse(const Verdict& verdict, std::string_view attempt) const;

  const StageContext& context_;
  const Workspace& work_ = context_.work;
  bool trains_;
  std::optional<double> max_drop_;
  bool is_judged_;
  bool holds_out_;
  std::optional<double> float_score_;
};

/// Throws Diverged if so many steps have made the model's outputs explode or collapse.
void require_alive(const StageContext& context, const Graph& trained, std::int64_t steps);

}  // namespace bitflock
