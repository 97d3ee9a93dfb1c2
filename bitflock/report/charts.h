#pragma once

// Charts as HTML with inline SVG.

#include "bitflock/base/json.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;  // x and y
  bool is_reference = false;                      // drawn lighter, and it may leave the chart
};

/// Half as wide as the page. Nothing if there are no points.
std::string line_chart(const std::vector<Series>& series, std::string_view x_label,
                       std::string_view y_label);

/// Of one of the `ranges` in findings.json.
std::string range_chart(const Json& range);

/// A bar for each name, made of parts that the `kinds` name.
std::string stacked_bars(const std::vector<std::pair<std::string, std::vector<double>>>& bars,
                         const Names& kinds);

}  // namespace bitflock
