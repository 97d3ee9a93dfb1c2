#pragma once

#include "bitflock/stages/journal.h"

namespace bitflock {

/// What a stage works from. Its row resolves it, and from then on it is only read.
struct StageContext {
  Workspace work;
  Fleet& fleet;
  Progress& progress;
  Inputs& inputs;
  std::optional<Handover> earlier;  // from the stage before
  bool input_is_quantized = false;
  bool inherits_original = false;
  int bits = 8;                   // that most of the result has, if it is quantized
  std::optional<Model> original;  // the float model behind a compressed result
  Samples judged;                 // held out to judge a quantized model on
  Samples rated;                  // held out to rate training on
  Samples training_views;         // the rest, as the model is shown them

  static StageContext open(const Job& job, const std::optional<Handover>& earlier, Inputs& inputs,
                           Progress& progress);

  [[nodiscard]] const Settings& settings() const { return work.job.settings; }
  [[nodiscard]] const Model& input() const { return work.source.model; }
  /// What the result is compared with, and learns from.
  [[nodiscard]] std::optional<Model> reference() const;
  [[nodiscard]] bool starts_untrained() const;
  void require_float_input(std::string_view advice) const;

  [[nodiscard]] std::string file_of(Graph graph) const;
  /// Only frozen files are scored: these give the model that a reader of the file gets.
  [[nodiscard]] Model model_in(const std::string& bytes) const;
  [[nodiscard]] Model as_shipped(const Graph& graph) const { return model_in(file_of(graph)); }
  /// The task's main metric, without a word to the user.
  [[nodiscard]] double score_on(const Samples& samples, const Model& model,
                                const std::optional<Model>& compared = std::nullopt) const;
};

}  // namespace bitflock
