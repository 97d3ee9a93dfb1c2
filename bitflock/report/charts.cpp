#include "bitflock/report/charts.h"

#include <array>
#include <cmath>
#include <numeric>

#include "bitflock/report/page.h"

namespace bitflock {
namespace {

// Okabe and Ito's, which colour-blind readers tell apart.
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                 "#e69f00", "#56b4e9", "#555555"};

const char* colour_of(std::size_t index) { return kColours.at(index % kColours.size()); }

bool is_drawn(double value) { return std::abs(value) < 1e100; }

std::string text_at(double x, double y, std::string_view anchor, std::string_view words,
                    std::string_view more = "") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}"{}>{}</text>)", x, y, anchor,
                     more, escaped(words));
}

std::string legend_of(const Names& names) {
  std::string legend;
  for (std::size_t i = 0; i < names.size(); ++i)
    legend += fmt::format(R"(<span class="key" style="color:{}">&#9632; {}</span> )", colour_of(i),
                          escaped(names[i]));
  return legend;
}

std::string figure(double width, double height, std::string_view drawing,
                   std::string_view caption) {
  return fmt::format(
      R"(<figure><svg width="{0}" viewBox="0 0 {0} {1}" role="img">{2}</svg><figcaption>{3}</figcaption></figure>)",
      width, height, drawing, caption);
}

// Round numbers that enclose some values, and where those lie in a chart.
class Axis {
 public:
  Axis(const std::vector<double>& values, double from, double to) : from_(from), to_(to) {
    const auto [least, most] = std::ranges::minmax(values);
    const double rough = std::max({most - least, std::abs(most) * 1e-3, 1e-9}) / 6;
    const double decade = std::pow(10, std::floor(std::log10(rough)));
    for (const double multiple : {10, 5, 2, 1})
      step_ = multiple * decade >= rough ? multiple * decade : step_;
    low_ = std::floor(least / step_) * step_;
    steps_ = std::max(1, static_cast<int>(std::ceil((most - low_) / step_)));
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
      if ((furthest > 0 && x > kReach * furthest) || !is_drawn(x) || !is_drawn(y)) continue;
      values.first.push_back(x);
      values.second.push_back(y);
    }
  }
  return values;
}

std::string line_of(const Series& series, const char* colour, const Axis& across, const Axis& up) {
  constexpr std::size_t kMostDots = 60;
  std::string corners;
  std::string dots;
  for (const auto& [x, y] : series.points) {
    if (!is_drawn(x) || !is_drawn(y)) continue;
    corners += fmt::format("{:.1f},{:.1f} ", across.place(x), up.place(y));
    if (series.points.size() > kMostDots) continue;
    dots +=
        fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="{}" fill="{}"/>)", across.place(x),
                    up.place(y), series.points.size() > 8 || series.is_reference ? 2 : 4, colour);
  }
  return fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="{}"/>{})",
                     corners, colour, series.is_reference ? 1 : 1.6, dots);
}

}  // namespace

std::string line_chart(const std::vector<Series>& series, std::string_view x_label,
                       std::string_view y_label) {
  constexpr double kLeft = 66;
  constexpr double kRight = 456;
  constexpr double kTop = 10;
  constexpr double kBottom = 240;
  constexpr double kMargin = 5;  // for dots on the edge
  const auto [xs, ys] = values_to_show(series);
  if (xs.empty()) return "";
  const Axis across(xs, kLeft, kRight);
  const Axis up(ys, kBottom, kTop);
  std::string grid;
  std::string labels =
      text_at((kLeft + kRight) / 2, kBottom + 36, "middle", x_label) +
      text_at(-(kTop + kBottom) / 2, 12, "middle", y_label, R"x( transform="rotate(-90)")x");
  for (const double x : across.ticks()) {
    grid += fmt::format("M{:.1f} {}V{}", across.place(x), kTop, kBottom);
    labels += text_at(across.place(x), kBottom + 17, "middle", fmt::format("{:.7g}", x));
  }
  for (const double y : up.ticks()) {
    grid += fmt::format("M{} {:.1f}H{}", kLeft, up.place(y), kRight);
    labels += text_at(kLeft - 6, up.place(y) + 4, "end", fmt::format("{:.6g}", y));
  }
  std::string lines;
  Names names;
  for (const Series& line : series) {
    lines += line_of(line, colour_of(names.size()), across, up);
    names.push_back(line.name);
  }
  return figure(
      kRight + 24, kBottom + 42,
      fmt::format(
          R"(<path d="{0}" stroke="#e2e6ea"/><svg x="{1}" y="{2}" width="{3}" height="{4}" viewBox="{1} {2} {3} {4}">{5}</svg>{6})",
          grid, kLeft - kMargin, kTop - kMargin, kRight - kLeft + 2 * kMargin,
          kBottom - kTop + 2 * kMargin, lines, labels),
      names == Names{""} ? "" : legend_of(names));
}

std::string range_chart(const Json& range) {
  constexpr double kWidth = 152;
  constexpr double kHeight = 52;
  const auto counts = range.at("counts").get<std::vector<double>>();
  const auto [from, to] = range.at("span").get<std::array<double, 2>>();
  if (counts.empty() || !(to > from)) return "";
  const double tallest = std::log1p(std::max(1.0, std::ranges::max(counts)));
  std::string outline = fmt::format("M0 {}", kHeight);
  for (const double count : counts)
    outline += fmt::format("V{:.0f}h{:.3f}", kHeight * (1 - std::log1p(count) / tallest),
                           kWidth / static_cast<double>(counts.size()));
  std::string drawing = fmt::format(R"(<path d="{}V{}z" fill="#7fb8d8"/>)", outline, kHeight);
  const auto clips = range.at("clip").get<std::array<double, 2>>();
  for (const double clip : clips)
    drawing += fmt::format(R"(<path d="M{:.1f} 0V{}" stroke="{}" stroke-width="1.5"/>)",
                           std::clamp(kWidth * (clip - from) / (to - from), 1.0, kWidth - 1),
                           kHeight, colour_of(1));
  return figure(kWidth, kHeight, drawing,
                escaped(fmt::format("{}\n{:.3g} to {:.3g}, {:.2f}% cut",
                                    range.at("tensor").get<std::string>(), clips[0], clips[1],
                                    100 * range.at("clipped").get<double>())));
}

std::string stacked_bars(const std::vector<std::pair<std::string, std::vector<double>>>& bars,
                         const Names& kinds) {
  constexpr double kLength = 640;
  constexpr double kRow = 38;
  double longest = 0;
  for (const auto& [name, parts] : bars)
    longest = std::max(longest, std::reduce(parts.begin(), parts.end()));
  if (longest <= 0) return "";
  std::string drawing;
  double y = 0;
  for (const auto& [name, parts] : bars) {
    drawing += text_at(0, y + 13, "start", name);
    double x = 0;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const double width = kLength * std::max(parts[i], 0.0) / longest;
      drawing += fmt::format(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="14" fill="{}"/>)", x,
                             y + 18, width, colour_of(i));
      x += width;
    }
    y += kRow;
  }
  return figure(kLength, y, drawing, legend_of(kinds));
}

}  // namespace bitflock
