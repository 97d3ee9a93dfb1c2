#pragma once

#include "bitflock/codec/rans.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// On the way to a table, real numbers are integers with so many bits after the point.
inline constexpr int kFractionBits = 12;

/// All probabilities that a codec codes by.
struct Tables {
  std::vector<std::int32_t> medians;  // for each channel of the bottleneck
  std::vector<Table> channels;        // of the distance from that
  std::vector<std::int32_t> bounds;   // between the scales' tables
  std::vector<Table> scales;          // none without a hyperprior

  /// From the graph's weights.
  static Tables fitted_to(const Graph& graph);
  /// From its metadata.
  static Tables stored_in(const Graph& graph);
  [[nodiscard]] std::string text() const;

  [[nodiscard]] const Table& for_scale(std::int32_t scale) const;
};

/// With the tables of its weights in its metadata.
Graph with_tables(Graph graph);

}  // namespace bitflock
