#pragma once

// The parts of a self-contained HTML page. All text that they are given stays text.

#include <string>
#include <string_view>
#include <vector>

#include "bitflock/data/image.h"

namespace bitflock {

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;  // x and y
  bool is_reference = false;                      // drawn lighter, and it may leave the chart
};

std::string html_page(std::string_view title, std::string_view body);
std::string html_element(std::string_view tag, std::string_view text);
/// The first row is the head.
std::string html_table(const std::vector<std::vector<std::string>>& rows);
std::string html_picture(const Image& image, std::string_view caption);
std::string html_chart(const std::vector<Series>& series, std::string_view x_label,
                       std::string_view y_label);

}  // namespace bitflock
