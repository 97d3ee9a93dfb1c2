// What a search has tried, and what pruning has left.

#include "bitflock/report/charts.h"
#include "bitflock/report/page.h"
#include "bitflock/report/sections.h"
#include "bitflock/stages/candidates.h"

namespace bitflock {
namespace {

std::string candidates_of(const RunRecord& run) {
  if (!run.summary.contains("candidates")) return "";
  std::vector<Series> series = {{"original", {{1, 0}}}};
  std::vector<Names> rows = {{"candidate", "drop", "cost", "multiply-adds", "size (bytes)", ""}};
  for (const Json& stored : run.summary["candidates"]) {
    const Candidate own = Candidate::from(stored);
    const std::string name = own.attempt.text();
    if (!own.rating) {
      rows.push_back({name, "-", "-", "-", "-", "failed"});
      continue;
    }
    const char* verdict = own.is_accurate() ? "" : "loses too much";
    rows.push_back({name, fmt::format("{:.2f}", own.rating->drop), fmt::format("{:.2f}", own.cost),
                    std::to_string(own.macs), std::to_string(own.bytes),
                    stored.contains("chosen") ? "chosen" : verdict});
    // A line for each means, over the widths.
    const std::string means = stored.at("means");
    if (std::ranges::count(series, means, &Series::name) == 0) series.push_back({means});
    auto& points = std::ranges::find(series, means, &Series::name)->points;
    points.emplace_back(own.cost, -own.rating->drop);
    std::ranges::sort(points);
  }
  return line_chart(series, "cost, as a share of the original's", "change in accuracy") +
         html_table(rows);
}

std::string widths_in(const RunRecord& run) {
  if (!run.findings.contains("widths")) return "";
  std::vector<Series> series = {{"before"}, {"after"}};
  std::vector<Names> rows = {{"layer", "before", "after"}};
  for (const Json& layer : run.findings["widths"]) {
    const auto number = static_cast<double>(rows.size());
    for (Series& own : series) own.points.emplace_back(number, layer.at(own.name));
    rows.push_back({fmt::format("{}. {}", number, layer.at("name").get<std::string>()),
                    layer["before"].dump(), layer["after"].dump()});
  }
  return line_chart(series, "layer", "filters") + html_details("Each layer", html_table(rows));
}

}  // namespace

std::string search_section(RunRecords runs) {
  return html_section("Candidates",
                      "Each was judged on held-out training images. Its cost is its expected time, "
                      "or its multiply-adds where the target has no table of costs.",
                      for_each_run(runs, candidates_of));
}

std::string width_section(RunRecords runs) {
  return html_section("Widths", "", for_each_run(runs, widths_in));
}

}  // namespace bitflock
