#pragma once

// Which layers get a codebook, and of what size.

#include <functional>

#include "bitflock/base/settings.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

struct CodebookSize {
  std::int64_t length = 0;  // of a block
  std::int64_t count = 0;   // of codewords; 0 leaves the layer float

  bool operator==(const CodebookSize&) const = default;
};

struct PlannedLayer {
  std::string label;
  std::string output;
  std::string weights;
  std::int64_t axis = 0;
  std::int64_t filters = 0;
  std::int64_t filter_length = 0;
  std::int64_t taps = 0;
  bool has_gain = false;
  bool is_delicate = false;  // a first or last layer that costs little in float
  bool is_given = false;     // by codebook.layers
  bool is_exact = false;     // it has so few distinct blocks that those are its codewords
  CodebookSize size;

  [[nodiscard]] std::int64_t elements() const { return filters * filter_length; }
  [[nodiscard]] bool is_clustered() const { return size.count > 0 && !is_exact; }
  /// The most codewords that so many blocks fill: fewer than a quarter as many.
  [[nodiscard]] std::int64_t most_codewords(std::int64_t length) const;
  /// About what a file spends on its weights.
  [[nodiscard]] std::int64_t bytes_at(CodebookSize other) const;
};

struct CodebookPlan {
  Graph graph;  // folded, with a bias in each layer; exact layers have their codebooks
  std::vector<PlannedLayer> layers;
  Names notes;

  [[nodiscard]] std::vector<PlannedLayer> clustered() const;
};

using FileSize = std::function<std::int64_t(const Graph&)>;

/// From the `codebook.*` settings. Refuses those that do not fit the float model.
CodebookPlan plan_codebooks(const Graph& model, const Settings& settings,
                            const FileSize& file_size);

/// Gives the layers that are open the sizes that lose least, in a file of at most so many bytes.
void fit_budget(CodebookPlan& plan, std::int64_t budget, const FileSize& file_size);

}  // namespace bitflock
