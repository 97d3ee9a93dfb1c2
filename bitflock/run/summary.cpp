#include "bitflock/run/summary.h"

#include "bitflock/codebook/counting.h"
#include "bitflock/stages/stage.h"
#include "bitflock/train/metrics.h"

namespace bitflock {
namespace {

std::string before_and_after_table(const Outcome& outcome) {
  const auto row = [](const auto& label, const auto& before, const auto& after,
                      const std::string& change = "") {
    return fmt::format("{:<20}{:>12}{:>12}{}{}\n", label, before, after,
                       change.empty() ? "" : "   ", change);
  };
  std::string table = row("", "before", "after", "change");
  for (const auto& [name, value] : outcome.metrics) {
    if (name.find(kOfClass) == std::string::npos)
      table += row(label_of(name), figure_text(name, outcome.baseline), figure_text(name, value),
                   change_text(name, outcome.baseline, outcome.metrics, outcome.sampling_errors));
  }
  table += row("size (bytes)", outcome.baseline_size_bytes, outcome.size_bytes,
               size_change_text(outcome.baseline_size_bytes, outcome.size_bytes));
  if (outcome.macs != outcome.baseline_macs)
    table += row("multiply-adds", outcome.baseline_macs, outcome.macs,
                 size_change_text(outcome.baseline_macs, outcome.macs));
  for (const auto& [cpu, factor] : outcome.speedups)
    table +=
        row(fmt::format("speed-up, {}", cpu), "1.00", fmt::format("{:.2f}", factor), "expected");
  if (outcome.counted_bytes == 0) return table;
  return table + row("as papers count (MB)", "",
                     fmt::format("{:.3f}", papers_megabytes(outcome.counted_bytes)));
}

Json figures_of(const Outcome& outcome) {
  const double speed =
      outcome.seconds > 0 ? static_cast<double>(outcome.images) / outcome.seconds : 0;
  Json figures = {{"steps", outcome.steps},
                  {"images_per_second", speed},
                  {"metrics", to_json(outcome.metrics)},
                  {"baseline", to_json(outcome.baseline)},
                  {"size_bytes", outcome.size_bytes},
                  {"baseline_size_bytes", outcome.baseline_size_bytes}};
  if (outcome.counted_bytes > 0) figures["counted_bytes"] = outcome.counted_bytes;
  if (outcome.macs > 0)
    figures.update({{"macs", outcome.macs}, {"baseline_macs", outcome.baseline_macs}});
  if (!outcome.sampling_errors.empty())
    figures["sampling_error"] = to_json(outcome.sampling_errors);
  if (!outcome.speedups.empty()) figures["expected_speedup"] = to_json(outcome.speedups);
  if (!outcome.candidates.empty()) figures["candidates"] = outcome.candidates;
  return figures;
}

}  // namespace

std::string outcome_tables(const std::vector<Outcome>& stages) {
  std::string tables;
  for (const Outcome& outcome : stages) {
    if (stages.size() > 1)
      tables += fmt::format("stage {}: {}\n", &outcome - stages.data() + 1, outcome.stage);
    tables += stage_named(outcome.stage).makes_model() ? before_and_after_table(outcome)
                                                       : metrics_table(outcome.metrics);
  }
  return tables;
}

Json stored(const Outcome& outcome) {
  Json json = figures_of(outcome);
  json.update({{"stage", outcome.stage}, {"images", outcome.images}, {"seconds", outcome.seconds}});
  return json;
}

Outcome outcome_in(const Json& json) {
  return {json.at("stage"),
          metrics_in(json.at("metrics")),
          metrics_in(json.at("baseline")),
          json.at("size_bytes"),
          json.at("baseline_size_bytes"),
          json.at("steps"),
          json.at("images"),
          json.at("seconds"),
          json.value("counted_bytes", std::int64_t{0}),
          metrics_in(json.value("sampling_error", Json::object())),
          metrics_in(json.value("expected_speedup", Json::object())),
          json.value("macs", std::int64_t{0}),
          json.value("baseline_macs", std::int64_t{0}),
          json.value("candidates", std::vector<Json>{})};
}

Json summary_of(std::string_view status, const std::vector<Outcome>& stages,
                std::size_t stage_count) {
  Outcome whole{.metrics = stages.back().metrics,
                .baseline = stages.front().baseline,
                .size_bytes = stages.back().size_bytes,
                .baseline_size_bytes = stages.front().baseline_size_bytes,
                .counted_bytes = stages.back().counted_bytes};
  if (stages.size() == 1) whole.sampling_errors = stages[0].sampling_errors;
  Json listed = Json::array();
  for (const Outcome& stage : stages) {
    whole.steps += stage.steps;
    if (whole.baseline_macs == 0) whole.baseline_macs = stage.baseline_macs;
    if (stage.macs > 0) whole.macs = stage.macs;
    if (!stage.candidates.empty()) whole.candidates = stage.candidates;
    whole.images += stage.images;
    whole.seconds += stage.seconds;
    if (stage_named(stage.stage).makes_model()) whole.speedups = stage.speedups;
    listed.emplace_back(Json{{"stage", stage.stage}}).update(figures_of(stage));
  }
  Json summary = {{"format", 1},
                  {"status", status},
                  {"command", stage_count > 1 ? "run" : stages.front().stage}};
  summary.update(figures_of(whole));
  if (stage_count > 1) summary["stages"] = listed;
  return summary;
}

}  // namespace bitflock
