#pragma once

#include <functional>
#include <optional>

#include "bitflock/run/report.h"
#include "bitflock/train/loop.h"

namespace bitflock {

/// What one stage leaves to the next.
struct Handover {
  Graph graph;
  std::int64_t size_bytes = 0;    // of its file
  std::optional<Graph> original;  // in float, if the graph is compressed
  bool quantized = false;
  std::optional<int> bits;  // of a stand-in, which has no quantizers to show them
};

/// Where a stage leaves its results. All workers make the same calls.
class StageJournal : public Journal {
 public:
  /// The stage's, to be filled in.
  virtual Outcome& outcome() = 0;
  /// The graph that `make` gives, or gave before the run was resumed.
  virtual Graph remember(const std::string& name, const std::function<Graph()>& make) = 0;
  /// Gives the files that go beside a model with this stem, by their endings.
  using Companions = std::function<std::map<std::string, std::string>(const std::string& stem)>;
  virtual void write_model(const std::string& bytes, const Companions& companions) = 0;
  /// One worker calls `find`, for what the report shows of the model. It may fail.
  virtual void write_findings(const std::function<Json()>& find) = 0;
};

}  // namespace bitflock
