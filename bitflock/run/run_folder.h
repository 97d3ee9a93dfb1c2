#pragma once

#include <optional>

#include "bitflock/base/descriptor.h"
#include "bitflock/base/progress.h"
#include "bitflock/run/report.h"
#include "bitflock/train/checkpoint.h"

namespace bitflock {

/// The files of a run. Only one worker touches them.
class RunFolder {
 public:
  static constexpr const char* kModel = "model.onnx";
  static constexpr const char* kRecipe = "recipe.yaml";
  static constexpr const char* kMetrics = "metrics.jsonl";
  static constexpr const char* kSummary = "summary.json";
  static constexpr const char* kStageModels = "stages";
  static constexpr const char* kProvenance = "provenance.json";
  static constexpr const char* kFindings = "findings.json";
  static constexpr const char* kReport = "report.html";
  static constexpr const char* kSkipped = "skipped.txt";
  static constexpr const char* kEvents = "tensorboard";
  static constexpr const char* kSweep = "sweep.json";  // in a folder of runs

  explicit RunFolder(fs::path path) : path_(std::move(path)) {}
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  [[nodiscard]] const fs::path& path() const { return path_; }
  /// From the summary; empty without one.
  [[nodiscard]] std::string status() const;
  [[nodiscard]] bool has_checkpoint() const { return !checkpoints().empty(); }
  /// Refuses to overwrite one of the `inputs`, or, unless forced, a run that is worth keeping.
  void require_free(const Names& inputs, bool force) const;

  /// Keeps other runs out until this process ends. Waits so many seconds for one that is ending.
  /// Does nothing to a folder that no run has used, unless told to `make` it.
  void lock(double patience, bool make, Progress& progress);
  /// Removes an earlier run's files, and no others.
  void clear() const;

  /// Keeps the one before it, and no older ones.
  void save_checkpoint(const State& state);
  /// The newest that is whole.
  State load_checkpoint(Progress& progress);
  /// What is written only once, beside the checkpoints.
  void save_inputs(const State& state) const;
  /// Empty if it is missing or damaged.
  [[nodiscard]] State load_inputs() const;

  /// Changes the status of a run that is no longer running, if it can.
  void mark(std::string_view status) const noexcept;

 private:
  /// By their numbers, oldest first.
  [[nodiscard]] std::map<std::int64_t, fs::path> checkpoints() const;
  [[nodiscard]] std::vector<fs::path> results() const;
  [[nodiscard]] Json summary() const;

  fs::path path_;
  std::optional<Descriptor> lock_;
  std::int64_t last_good_ = 0;
};

}  // namespace bitflock
