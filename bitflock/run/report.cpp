#include "bitflock/run/report.h"

#include <algorithm>
#include <cmath>
#include "bitflock/codebook/counting.h"

namespace bitflock {
namespace {

constexpr const char* kClasses = "classes";

bool is_count(const std::string& name) { return name == "images"; }

bool is_of_class(const std::string& name) { return name.find(kOfClass) != std::string::npos; }

bool is_plain_number(const std::string& name) {
  return name.ends_with("bpp") || name.ends_with("_seconds") || name == "ms_ssim";
}

std::string cell(const Metrics& metrics, const std::string& name) {
  const auto found = std::ranges::find(metrics, name, &Metrics::value_type::first);
  return found == metrics.end() ? "-" : figure_text(name, found->second);
}

std::string before_and_after_table(const Outcome& outcome) {
  const auto row = [](const auto& label, const auto& before, const auto& after) {
    return fmt::format("{:<20}{:>12}{:>12}\n", label, before, after);
  };
  std::string table = row("", "before", "after");
  for (const auto& [name, value] : outcome.metrics) {
    if (!is_of_class(name))
      table += row(label_of(name), cell(outcome.baseline, name), cell(outcome.metrics, name));
  }
  table += row("size (bytes)", outcome.baseline_size_bytes, outcome.size_bytes);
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
  return figures;
}

Metrics metrics_in(const Json& json) {
  Metrics metrics;
  const auto add = [&](const Json& figures, const std::string& suffix) {
    for (const auto& item : figures.items()) {
      if (item.key() != kClasses)
        metrics.emplace_back(item.key() + suffix,
                             item.value().is_number() ? item.value().get<double>() : NAN);
    }
  };
  add(json, "");
  const Json classes = json.value(kClasses, Json::object());
  for (const auto& item : classes.items()) add(item.value(), kOfClass + item.key());
  return metrics;
}

}  // namespace

Json to_json(const Metrics& metrics) {
  Json json = Json::object();
  Json classes = Json::object();
  for (const auto& [name, value] : metrics) {
    const std::size_t mark = name.find(kOfClass);
    Json& place =
        is_of_class(name) ? classes[name.substr(mark + 1)][name.substr(0, mark)] : json[name];
    place = is_count(name) ? Json(static_cast<std::int64_t>(value)) : Json(value);
  }
  if (!classes.empty()) json[kClasses] = classes;
  return json;
}

std::string json_text(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string json_line(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string label_of(const std::string& name) {
  if (is_count(name) || is_plain_number(name)) return name;
  return name + (name == "sqnr" || name.ends_with("psnr") ? " (dB)" : " (%)");
}

std::string figure_text(const std::string& name, double value) {
  if (is_plain_number(name)) return fmt::format("{:.4f}", value);
  return fmt::format("{:.{}f}", value, is_count(name) ? 0 : 2);
}

std::string text_table(const std::vector<Names>& rows) {
  std::string text;
  for (const Names& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const auto size_in = [&](const Names& any) { return any[i].size(); };
      text +=
          fmt::format("{:<{}}", row[i],
                      i + 1 < row.size() ? size_in(std::ranges::max(rows, {}, size_in)) + 2 : 0);
    }
    text += '\n';
  }
  return text + '\n';
}

std::string metrics_table(const Metrics& metrics) {
  std::string table;
  for (const auto& [name, value] : metrics) {
    if (!is_of_class(name))
      table += fmt::format("{:<20}{:>12}\n", label_of(name), cell(metrics, name));
  }
  const Json classes = to_json(metrics).value(kClasses, Json::object());
  if (classes.empty()) return table;
  table += fmt::format("\n{:<26}", "class");
  for (const auto& figure : classes.front().items())
    table += fmt::format("{:>12}", label_of(figure.key()));
  for (const auto& item : classes.items()) {
    table += fmt::format("\n{:<26}", item.key());
    for (const Json& figure : item.value()) table += fmt::format("{:>12.2f}", figure.get<double>());
  }
  table += '\n';
  return table;
}

std::string outcome_tables(const std::vector<Outcome>& stages) {
  std::string tables;
  for (const Outcome& outcome : stages) {
    if (stages.size() > 1)
      tables += fmt::format("stage {}: {}\n", &outcome - stages.data() + 1, outcome.stage);
    tables +=
        outcome.stage == "eval" ? metrics_table(outcome.metrics) : before_and_after_table(outcome);
  }
  return tables;
}

Json Outcome::stored() const {
  Json json = figures_of(*this);
  json.update({{"stage", stage}, {"images", images}, {"seconds", seconds}});
  return json;
}

Outcome Outcome::from_stored(const Json& json) {
  return {json.at("stage"),
          metrics_in(json.at("metrics")),
          metrics_in(json.at("baseline")),
          json.at("size_bytes"),
          json.at("baseline_size_bytes"),
          json.at("steps"),
          json.at("images"),
          json.at("seconds"),
          json.value("counted_bytes", std::int64_t{0})};
}

Json summary_of(std::string_view status, const std::vector<Outcome>& stages,
                std::size_t stage_count) {
  Outcome whole{.metrics = stages.back().metrics,
                .baseline = stages.front().baseline,
                .size_bytes = stages.back().size_bytes,
                .baseline_size_bytes = stages.front().baseline_size_bytes,
                .counted_bytes = stages.back().counted_bytes};
  Json listed = Json::array();
  for (const Outcome& stage : stages) {
    whole.steps += stage.steps;
    whole.images += stage.images;
    whole.seconds += stage.seconds;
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
