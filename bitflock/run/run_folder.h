#pragma once

#include "bitflock/base/descriptor.h"
#include "bitflock/base/json.h"
#include "bitflock/base/progress.h"
#include "bitflock/graph/graph.h"
#include "bitflock/train/checkpoint.h"

namespace bitflock {

struct Writer;

/// The files of a run. Only one worker touches them. A run that is to replace something is its
/// *successor*: it works in a folder inside, and moves up when it is done.
class RunFolder {
 public:
  static constexpr const char* kModel = "model.onnx";
  static constexpr const char* kRecipe = "recipe.yaml";
  static constexpr const char* kBest = "best-so-far.onnx";  // of a search, until it ends
  static constexpr const char* kChosen = "chosen.yaml";
  static constexpr const char* kMetrics = "metrics.jsonl";
  static constexpr const char* kSummary = "summary.json";
  static constexpr const char* kStageModels = "stages";
  static constexpr const char* kProvenance = "provenance.json";
  static constexpr const char* kFindings = "findings.json";
  static constexpr const char* kReport = "report.html";
  static constexpr const char* kSkipped = "skipped.txt";
  static constexpr const char* kEvents = "tensorboard";
  static constexpr const char* kSweep = "sweep.json";  // in a folder of runs
  static constexpr const char* kSuccessor = "next.partial";
  // What is kept beside the checkpoints.
  static constexpr const char* kInputs = "inputs";
  static constexpr const char* kResult = "result";  // the model and its companions, by their names
  static constexpr const char* kDamaged = "damaged";

  explicit RunFolder(fs::path path) : home_(path), path_(std::move(path)) {}
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  /// The folder that the user named, and the one that holds the run's files for now.
  [[nodiscard]] const fs::path& home() const { return home_; }
  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] bool is_successor() const { return path_ != home_; }
  /// Within the folder, for a stage with this index that is not the last to make a model.
  static fs::path stage_model(std::size_t index, const std::string& stage);

  /// From the summary; empty without one.
  [[nodiscard]] std::string status() const;
  /// Those that the summary tells of.
  [[nodiscard]] Names stages() const;
  [[nodiscard]] bool has_checkpoint() const { return !checkpoints().empty(); }
  /// What a new run of these stages would replace, and is worth keeping.
  [[nodiscard]] std::vector<fs::path> at_stake(const Names& stages) const;
  /// Refuses to overwrite one of the `inputs`, or, unless forced, anything at stake.
  void require_free(const Names& inputs, const Names& stages, bool force) const;
  /// Refuses a file of the user's own where this one would go.
  void require_free_for(const Writer& writer) const;
  void require_no_result_among(const Names& inputs, const Names& stages) const;

  /// Keeps other runs out until this process ends. Waits so many seconds for one that is ending.
  /// Does nothing to a folder that no run has used, unless told to `make` it.
  void lock(double patience, bool make, Progress& progress);
  [[nodiscard]] bool is_locked() const { return lock_.has_value(); }

  /// Turns to the successor, if one has begun, and says whether.
  bool follow();
  /// Makes room for a new run: for a successor, or else in place of what is there.
  void begin(bool as_successor, Progress& progress);
  /// Whether a successor was interrupted while it moved up.
  [[nodiscard]] bool is_half_moved() const;
  /// Moves a successor up. Does nothing for another run.
  void succeed();
  /// Removes an earlier run's files, and no others.
  void clear() const;
  /// With its companions.
  void remove_model(const char* name = kModel) const;
  void remove_report() const;

  /// Keeps the one before it, and no older ones.
  void save_checkpoint(const State& state);
  /// The newest that is whole.
  State load_checkpoint(Progress& progress);
  void save(const char* name, const State& state) const;
  /// Empty if it is missing or damaged.
  [[nodiscard]] State load(const char* name) const;

  /// Changes the status of a run that is no longer running, if it can.
  void mark(std::string_view status, std::string_view error = "") const noexcept;

 private:
  /// By their numbers, oldest first.
  [[nodiscard]] std::map<std::int64_t, fs::path> checkpoints() const;
  /// Those that are there, of the run that it holds and of a new one with these stages.
  [[nodiscard]] std::vector<fs::path> results(const Names& new_stages) const;
  [[nodiscard]] Json summary() const;
  [[nodiscard]] bool holds_sweep() const;
  [[nodiscard]] bool holds_run() const;

  fs::path home_;
  fs::path path_;
  std::optional<Descriptor> lock_;
  std::int64_t last_good_ = 0;
};

}  // namespace bitflock
