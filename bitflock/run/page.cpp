#include "bitflock/run/page.h"

#include <fmt/format.h>
#include <yaml-cpp/binary.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "bitflock/base/text.h"
#include "bitflock/data/raster.h"

namespace bitflock {
namespace {

constexpr const char* kStyle =
    "body{font:15px/1.5 system-ui,sans-serif;max-width:64em;margin:2em auto;padding:0 "
    "1em;color:#222}"
    "table{border-collapse:collapse;margin:1em 0}td,th{padding:.2em .9em;text-align:right;"
    "border-bottom:1px solid #ddd}td:first-child,th:first-child{text-align:left}"
    "figure{display:inline-block;margin:.4em;max-width:47%;vertical-align:top}img,svg{max-width:"
    "100%}"
    "svg{font-size:13px}";
// Okabe and Ito's, which colour-blind readers tell apart.
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                 "#e69f00", "#56b4e9", "#555555"};

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : as_utf8(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return safe;
}

// Round numbers that enclose some values, and where those lie in a chart.
class Axis {
 public:
  Axis(const std::vector<double>& values, double from, double to) : from_(from), to_(to) {
    const auto [least, most] = std::ranges::minmax(values);
    const double rough = std::max({most - least, std::abs(most) * 1e-3, 1e-9}) / 8;
    const double decade = std::pow(10, std::floor(std::log10(rough)));
    for (const double multiple : {10, 5, 2, 1})
      step_ = multiple * decade >= rough ? multiple * decade : step_;
    low_ = std::floor(least / step_) * step_;
    steps_ = static_cast<int>((most - low_) / step_) + 1;
  }

  [[nodiscard]] double place(double value) const {
    return from_ + (to_ - from_) * (value - low_) / (steps_ * step_);
  }
  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> all;
    for (int i = 0; i <= steps_; ++i) all.push_back(low_ + i * step_);
    return all;
  }

 private:
  double from_;
  double to_;
  double step_ = 1;
  double low_;
  int steps_;
};

// The chart shows the main series, and as much of the others as lies near them.
std::pair<std::vector<double>, std::vector<double>> values_to_show(
    const std::vector<Series>& series) {
  constexpr double kReach = 3;
  double furthest = 0;
  for (const Series& line : series) {
    for (const auto& [x, y] : line.points)
      furthest = line.is_reference ? furthest : std::max(furthest, x);
  }
  std::pair<std::vector<double>, std::vector<double>> values;
  for (const Series& line : series) {
    for (const auto& [x, y] : line.points) {
      if (furthest > 0 && x > kReach * furthest) continue;
      values.first.push_back(x);
      values.second.push_back(y);
    }
  }
  return values;
}

}  // namespace

std::string html_page(std::string_view title, std::string_view body) {
  return fmt::format(
      "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\"><link rel=\"icon\" "
      "href=\"data:,\">{}"
      "<style>{}</style></head>\n<body>{}{}</body></html>\n",
      html_element("title", title), kStyle, html_element("h1", title), body);
}

std::string html_element(std::string_view tag, std::string_view text) {
  return fmt::format("<{0}>{1}</{0}>\n", tag, escaped(text));
}

std::string html_table(const std::vector<std::vector<std::string>>& rows) {
  std::string html = "<table>";
  for (const auto& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row)
      html += html_element(&row == rows.data() ? "th" : "td", cell);
    html += "</tr>";
  }
  return html + "</table>\n";
}

std::string html_picture(const Image& image, std::string_view caption) {
  const std::string png = encode_png(image.size(), image.channels, 8, image.pixels.data());
  return fmt::format(
      R"(<figure><img alt="{}" src="data:image/png;base64,{}">{}</figure>)", escaped(caption),
      YAML::EncodeBase64(reinterpret_cast<const unsigned char*>(png.data()), png.size()),
      html_element("figcaption", caption));
}

std::string html_chart(const std::vector<Series>& series, std::string_view x_label,
                       std::string_view y_label) {
  constexpr double kLeft = 60;
  constexpr double kRight = 660;
  constexpr double kTop = 10;
  constexpr double kBottom = 410;
  const auto [xs, ys] = values_to_show(series);
  if (xs.empty()) return "";
  const Axis across(xs, kLeft, kRight);
  const Axis up(ys, kBottom, kTop);
  const auto text = [](double x, double y, std::string_view more, std::string_view words) {
    return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" {}>{}</text>)", x, y, more, escaped(words));
  };
  std::string grid;
  std::string labels =
      text((kLeft + kRight) / 2, kBottom + 40, R"(text-anchor="middle")", x_label) +
      text(-(kTop + kBottom) / 2, 14, R"svg(text-anchor="middle" transform="rotate(-90)")svg",
           y_label);
  for (const double x : across.ticks()) {
    grid += fmt::format("M{:.1f} {}V{}", across.place(x), kTop, kBottom);
    labels +=
        text(across.place(x), kBottom + 18, R"(text-anchor="middle")", fmt::format("{:.6g}", x));
  }
  for (const double y : up.ticks()) {
    grid += fmt::format("M{} {:.1f}H{}", kLeft, up.place(y), kRight);
    labels += text(kLeft - 6, up.place(y) + 4, R"(text-anchor="end")", fmt::format("{:.6g}", y));
  }
  std::string lines;
  for (std::size_t i = 0; i < series.size(); ++i) {
    const char* colour = kColours.at(i % kColours.size());
    std::string corners;
    for (const auto& [x, y] : series[i].points) {
      corners += fmt::format("{:.1f},{:.1f} ", across.place(x), up.place(y));
      lines += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="{}" fill="{}"/>)", across.place(x),
                           up.place(y), series[i].is_reference ? 2 : 5, colour);
    }
    lines += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="{}"/>)",
                         corners, colour, series[i].is_reference ? 1 : 2);
    labels += text(kRight + 14, kTop + 18 * static_cast<double>(i + 1),
                   fmt::format(R"(fill="{}")", colour), series[i].name);
  }
  return fmt::format(
      R"(<svg viewBox="0 0 960 460" role="img"><path d="{0}" stroke="#e4e4e4"/><svg x="{1}" y="{2}" width="{3}" height="{4}" viewBox="{1} {2} {3} {4}">{5}</svg>{6}</svg>)",
      grid, kLeft, kTop, kRight - kLeft, kBottom - kTop, lines, labels);
}

}  // namespace bitflock
