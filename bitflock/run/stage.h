#pragma once

#include <optional>

#include "bitflock/codebook/plan.h"
#include "bitflock/quant/damage.h"
#include "bitflock/quant/live_norm.h"
#include "bitflock/run/stage_journal.h"
#include "bitflock/run/training_plan.h"
#include "bitflock/run/workspace.h"
#include "bitflock/train/closeness.h"

namespace bitflock {

/// One stage of a run, from checking its input to scoring its output.
class Stage {
 public:
  /// Resolves the settings and refuses what cannot work, but does none of the work. The job's
  /// command is the stage's name. `trains` says whether any stage of the run learns from images.
  Stage(const Job& job, const std::optional<Handover>& earlier, bool trains, Inputs& inputs,
        Progress& progress);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  [[nodiscard]] const Settings& settings() const { return work_.job.settings; }
  /// Like the result in all but its weights and quantizers, to plan the next stage on.
  [[nodiscard]] Handover stand_in() const;
  /// A damaged image is better found before the work than after it.
  void check_images(Progress& progress);
  /// And so is wrong preprocessing.
  void check_preprocessing(Progress& progress);

  /// How much there is to do.
  struct Extent {
    std::int64_t steps = 0;
    std::int64_t step_images = 0;  // of all steps
    std::int64_t training_images = 0;
    std::int64_t scored_images = 0;
    std::int64_t image_bytes = 0;  // of one that is kept decoded
  };
  [[nodiscard]] Extent extent() const;

  Handover run(StageJournal& journal);

 private:
  [[nodiscard]] const std::string& name() const { return work_.job.command; }
  [[nodiscard]] const Model& input() const { return work_.subject.model; }
  /// What the result is compared with, and learns from.
  [[nodiscard]] std::optional<Model> reference() const;
  [[nodiscard]] std::string file_of(Graph graph) const;
  [[nodiscard]] Model as_shipped(const std::string& bytes) const;
  [[nodiscard]] Model shipped_input() const;

  [[nodiscard]] bool starts_untrained() const;
  void require_float_input(std::string_view advice) const;
  /// With the precision that training may use. Scores and ranges are always taken in float32.
  [[nodiscard]] Runtime for_training(Runtime runtime) const;
  void note_missing_formats(Start from) const;
  Training& plan(Start from, const Model& teacher);
  void plan_calibration();
  void plan_float_training();
  void set_float_student(const Graph& graph, const FrozenLayers& frozen, Training& training) const;
  Graph train_in_float(const Model& model, Training& training, const FrozenLayers& frozen,
                       Journal& journal);
  void plan_quantized_training();
  Graph quantized_input(StageJournal& journal);
  void prepare_quantized_student(StageJournal& journal);
  void plan_codec();
  Graph train_codec(const Training& training, StageJournal& journal);
  /// The input codec with the weights of its training form.
  [[nodiscard]] Graph learnt_codec(const Graph& trained) const;
  void score_codecs(const std::string& bytes, Outcome& outcome);
  void plan_codebooks();
  Graph make_codebooks(const CodebookPlan& plan, Training& training, const FrozenLayers& frozen,
                       StageJournal& journal);
  Graph tune_layer(Graph graph, const Graph& exact, const std::vector<PlannedLayer>& layers,
                   std::size_t index, Training training, Journal& journal);
  /// The result of training, from the graph that was trained.
  [[nodiscard]] Graph settled(const Graph& trained) const;
  /// Holds out the training images that the quantized model is judged on.
  void plan_judging();
  [[nodiscard]] bool is_judged() const;
  [[nodiscard]] std::int64_t judged_count() const;
  [[nodiscard]] Closeness closeness_of(const Graph& graph, const Model& original) const;
  [[nodiscard]] double score_on_judged(const Model& model) const;
  /// On the graph's file, by `quant.max_drop` or else by `quant.guard`.
  Verdict verdict_on(const Graph& graph);
  [[noreturn]] void refuse_result(const Verdict& verdict, std::string_view attempt) const;
  Graph calibrated();
  /// The result of QAT: the calibrated model, if training has done harm.
  Graph better_of(const Graph& trained, const Graph& untrained);
  [[nodiscard]] Vitals vitals(const Model& model) const;
  /// Throws if training has diverged or collapsed.
  void require_alive(const Model& trained) const;

  Graph make(StageJournal& journal);
  /// The float model whose layers compare with those of a compressed result.
  [[nodiscard]] std::optional<Graph> exact_twin() const;
  void score(const std::string& bytes, Outcome& outcome);

  Fleet& fleet_;
  Progress& progress_;
  Workspace work_;
  bool follows_another_;
  bool input_is_quantized_;
  bool quantizes_;  // or an earlier stage has
  bool inherits_original_;
  int bits_;                       // that most of the result has, if it is quantized
  std::optional<Model> original_;  // the float model behind a compressed result
  std::optional<Graph>
      unclustered_;  // the input, with its channels ordered as the codebooks have them
  std::optional<Training> training_;
  std::optional<FrozenLayers> frozen_;
  std::optional<CodebookPlan> codebooks_;
  std::optional<LiveNorm> live_norm_;
  Samples judged_;
  std::optional<double> float_score_;  // on those
};

}  // namespace bitflock
