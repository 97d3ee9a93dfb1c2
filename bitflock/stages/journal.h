#pragma once

#include "bitflock/train/loop.h"
#include "bitflock/workspace/workspace.h"

namespace bitflock {

/// What a stage did, or has done so far.
struct Outcome {
  std::string stage;
  Metrics metrics;   // of the output model
  Metrics baseline;  // of the input model
  std::int64_t size_bytes = 0;
  std::int64_t baseline_size_bytes = 0;
  std::int64_t steps = 0;
  std::int64_t images = 0;  // that those steps trained on, and
  double seconds = 0;       // the time that they took

  std::int64_t counted_bytes = 0;  // of a float model with codebooks, as the papers count
  Metrics sampling_errors;         // of the changes from the baseline
  Metrics speedups;                // expected over the float model, for each kind of CPU
  std::int64_t macs = 0;           // multiply-adds for one sample
  std::int64_t baseline_macs = 0;
  std::vector<Json> candidates;  // that a search has tried
};

/// What one stage leaves to the next.
struct Handover {
  Graph graph;
  std::int64_t size_bytes = 0;    // of its file
  std::optional<Graph> original;  // in float, if the graph is compressed
  bool quantized = false;
  std::optional<int> bits;  // of a stand-in, which has no quantizers to show them
};

/// What the report looks into.
struct Exhibit {
  Graph result;                // the working graph
  std::optional<Graph> exact;  // as `Stage::float_twin` gives it
  Json latency;                // null unless the result is quantized for a target with costs
  bool is_pruned = false;
};

/// A stage as a recipe holds it.
struct StageChoice {
  std::string name;
  Settings settings;
};

/// Where a stage leaves its results. All workers make the same calls.
class StageJournal : public Journal {
 public:
  /// The stage's, to be filled in.
  virtual Outcome& outcome() = 0;
  /// The graph that `make` gives, or gave before the run was resumed.
  virtual Graph remember(const std::string& name, const std::function<Graph()>& make) = 0;

  // Only a run has files.

  /// Gives the files that go beside a model with this stem, by their endings.
  using Companions = std::function<std::map<std::string, std::string>(const std::string& stem)>;
  virtual void write_model(const std::string& /*bytes*/, const Companions& /*companions*/) {}
  /// A search's best file so far, and the stages that would make it in the search's place.
  virtual void write_best(const std::string& /*bytes*/, const Companions& /*companions*/,
                          const std::vector<StageChoice>& /*stages*/) {}
  virtual void write_findings(const Workspace& /*work*/, const Exhibit& /*exhibit*/) {}
};

}  // namespace bitflock
