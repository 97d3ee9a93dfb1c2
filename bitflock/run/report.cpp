#include "bitflock/run/report.h"

#include <algorithm>

namespace bitflock {
namespace {

bool is_count(const std::string& name) { return name == "images"; }

std::string label_of(const std::string& name) {
  if (is_count(name)) return name;
  return name + (name == "sqnr" ? " (dB)" : " (%)");
}

std::string cell(const Metrics& metrics, const std::string& name) {
  const auto found = std::ranges::find(metrics, name, &Metrics::value_type::first);
  return found == metrics.end() ? "-"
                                : fmt::format("{:.{}f}", found->second, is_count(name) ? 0 : 2);
}

}  // namespace

Json to_json(const Metrics& metrics) {
  Json json = Json::object();
  for (const auto& [name, value] : metrics)
    json[name] = is_count(name) ? Json(static_cast<std::int64_t>(value)) : Json(value);
  return json;
}

std::string json_text(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string metrics_table(const Metrics& metrics) {
  std::string table;
  for (const auto& [name, value] : metrics)
    table += fmt::format("{:<14}{:>12}\n", label_of(name), cell(metrics, name));
  return table;
}

std::string before_and_after_table(const Outcome& outcome) {
  const auto row = [](const auto& label, const auto& before, const auto& after) {
    return fmt::format("{:<14}{:>12}{:>12}\n", label, before, after);
  };
  std::string table = row("", "before", "after");
  for (const auto& [name, value] : outcome.metrics) {
    table += row(label_of(name), cell(outcome.baseline, name), cell(outcome.metrics, name));
  }
  return table + row("size (bytes)", outcome.baseline_size_bytes, outcome.size_bytes);
}

}  // namespace bitflock
