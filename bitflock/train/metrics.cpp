#include "bitflock/train/metrics.h"

namespace bitflock {
namespace {

constexpr const char* kClasses = "classes";

bool is_count(const std::string& name) { return name == "images"; }

bool is_of_class(const std::string& name) { return name.find(kOfClass) != std::string::npos; }

bool is_plain_number(const std::string& name) {
  return name.ends_with("bpp") || name.ends_with("_seconds") || name == "ms_ssim";
}

std::optional<double> value_of(const std::string& name, const Metrics& metrics) {
  const auto found = std::ranges::find(metrics, name, &Metrics::value_type::first);
  return found == metrics.end() ? std::nullopt : std::optional(found->second);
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

std::string label_of(const std::string& name) {
  if (is_count(name) || is_plain_number(name)) return name;
  return name + (name == "sqnr" || name.ends_with("psnr") ? " (dB)" : " (%)");
}

std::string figure_text(const std::string& name, double value) {
  if (is_plain_number(name)) return fmt::format("{:.4f}", value);
  return fmt::format("{:.{}f}", value, is_count(name) ? 0 : 2);
}

std::string figure_text(const std::string& name, const Metrics& metrics) {
  const std::optional<double> value = value_of(name, metrics);
  return value ? figure_text(name, *value) : "-";
}

std::string change_text(const std::string& name, const Metrics& before, const Metrics& after,
                        const Metrics& sampling_errors) {
  const double change = value_of(name, after).value_or(NAN) - value_of(name, before).value_or(NAN);
  if (std::isnan(change) || is_count(name)) return "";
  const std::optional<double> error = value_of(name, sampling_errors);
  return (change >= 0 ? "+" : "") + figure_text(name, change) +
         (error ? " ± " + figure_text(name, *error) : "");
}

std::string size_change_text(std::int64_t before, std::int64_t after) {
  if (before <= 0 || after <= 0) return "";
  return fmt::format("{:+.1f}%",
                     100 * (static_cast<double>(after) / static_cast<double>(before) - 1));
}

std::string metrics_table(const Metrics& metrics) {
  std::string table;
  for (const auto& [name, value] : metrics) {
    if (!is_of_class(name))
      table += fmt::format("{:<20}{:>12}\n", label_of(name), figure_text(name, metrics));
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

}  // namespace bitflock
