#include "bitflock/report/sections.h"

#include <fmt/ranges.h>

#include "bitflock/base/text.h"
#include "bitflock/report/charts.h"
#include "bitflock/report/page.h"

namespace bitflock {
namespace {

Json list_in(const Json& object, const char* key) { return object.value(key, Json::array()); }

Series layer_series(const std::string& name, const RunRecord& run) {
  Series series{name};
  for (double number = 0; const Json& layer : list_in(run.findings, "layers")) {
    ++number;
    if (layer.at("sqnr").is_number()) series.points.emplace_back(number, layer["sqnr"]);
  }
  return series;
}

// In their order, or the `worst` by how far each falls below the one before it.
std::string layer_table(const RunRecord& run, std::optional<std::size_t> worst) {
  const Json layers = list_in(run.findings, "layers");
  std::vector<std::pair<double, Names>> entries;
  std::optional<double> before;
  for (const auto& [number, decibels] : layer_series("", run).points) {
    const double change = decibels - std::exchange(before, decibels).value_or(decibels);
    const std::string name = layers.at(static_cast<std::size_t>(number) - 1).at("name");
    entries.push_back({change,
                       {fmt::format("{}. {}", number, name), fmt::format("{:.1f}", decibels),
                        fmt::format("{:+.1f}", change)}});
  }
  if (worst) {
    std::ranges::sort(entries);
    entries.resize(std::min(entries.size(), *worst));
  }
  std::vector<Names> rows = {{worst ? "largest drops" : "layer", "dB", "change"}};
  for (const auto& [change, row] : entries) rows.push_back(row);
  return html_table(rows);
}

std::string times_of(const Json& command) {
  std::vector<std::pair<std::string, std::vector<double>>> bars;
  const double whole = command.at("seconds");
  for (const Json& worker : command.at("workers")) {
    const double working = worker.value("working_seconds", 0.0);
    const double waiting = worker.value("waiting_seconds", 0.0);
    bars.push_back({fmt::format("{}: {:.1f} s, {:.1f} s and {:.1f} s", worker.value("name", ""),
                                working, waiting, whole - working - waiting),
                    {working, waiting, whole - working - waiting}});
  }
  return stacked_bars(bars, {"on its own slices", "waiting for slower workers",
                             "exchanges, updates, files and other steps that all share"});
}

std::string origin_of(const RunRecord& run) {
  std::vector<Names> rows = {{"What", "Value"}};
  for (const Json& input : list_in(run.provenance, "inputs"))
    rows.push_back({input.at("name"), "digest " + input.value("digest", "")});
  for (const Json& command : list_in(run.provenance, "commands")) {
    Names versions;
    for (const auto& item : command.at("versions").items())
      versions.push_back(fmt::format("{} {}", item.key(), item.value().get<std::string>()));
    rows.insert(rows.end(),
                {{"command", command.at("command")},
                 {"started", fmt::format("{}, and ran for {}", command.value("started", ""),
                                         clock_time(command.at("seconds")))},
                 {"versions", fmt::format("{}", fmt::join(versions, "; "))},
                 {"hardware", fmt::format("{}; {}", command.value("resources", ""),
                                          command.at("workers").at(0).value("machine", ""))}});
  }
  const std::string skipped = fmt::format("{}", fmt::join(run.skipped, "\n"));
  return html_table(rows) +
         html_details(fmt::format("{} damaged image(s) were left out", run.skipped.size()),
                      skipped.empty() ? "" : html_element("pre", skipped)) +
         html_details("recipe.yaml", html_element("pre", run.recipe_text));
}

}  // namespace

std::string for_each_run(RunRecords runs,
                         const std::function<std::string(const RunRecord&)>& part) {
  std::string html;
  for (const RunRecord& run : runs)
    html += runs.size() > 1 ? html_details(run.name, part(run)) : part(run);
  return html;
}

std::string latency_section(RunRecords runs) {
  const auto tables = [](const RunRecord& run) {
    const Json latency = run.findings.value("latency", Json::object());
    const auto table = [&](const char* key, const char* heading) {
      std::vector<Names> rows = {{heading, "float (ms)", "quantized (ms)"}};
      for (const Json& row : list_in(latency, key))
        rows.push_back({row.at("name"), fmt::format("{:.3f}", row.at("before").get<double>()),
                        fmt::format("{:.3f}", row.at("after").get<double>())});
      return html_table(rows);
    };
    return table("kinds", "kind of step") +
           html_details("The slowest nodes", table("nodes", "node"));
  };
  return html_section("Where the time goes",
                      "Expected for one image on one thread, by the target's table of costs. "
                      "'bitflock verify' measures the whole.",
                      for_each_run(runs, tables));
}

std::string layer_section(RunRecords runs) {
  constexpr std::size_t kWorst = 8;
  std::vector<Series> series;
  for (const RunRecord& run : runs)
    series.push_back(layer_series(runs.size() > 1 ? run.name : "", run));
  std::string html = line_chart(series, "layer", "SQNR (dB)");
  if (html.empty()) return "";
  if (runs.size() == 1) html += "<figure>" + layer_table(runs[0], kWorst) + "</figure>";
  html += html_details("Each layer", for_each_run(runs, [](const RunRecord& run) {
                         return layer_table(run, std::nullopt);
                       }));
  return html_section("Error by layer",
                      "Each layer's output against the float model's; higher is better. It "
                      "includes the errors of earlier layers.",
                      html);
}

std::string range_section(RunRecords runs) {
  const auto charts = [](const RunRecord& run) {
    constexpr int kShown = 12;
    std::string shown;
    std::string rest;
    for (int number = 0; const Json& range : list_in(run.findings, "ranges"))
      (number++ < kShown ? shown : rest) += range_chart(range);
    return shown + html_details("The other activations", rest);
  };
  return html_section("Ranges",
                      "Each quantized activation's values, counted logarithmically, and its clip "
                      "points. The most clipped come first.",
                      for_each_run(runs, charts));
}

std::string rate_section(const RunRecord& run) {
  std::vector<Series> series;
  for (const Json& curve : list_in(run.findings, "curves"))
    series.push_back({curve.at("name"), curve.at("points"), !series.empty()});
  return html_section(
      "Rate and distortion",
      "On the middles of a few images, from real files. 'bitflock report' takes all images whole.",
      line_chart(series, "bits per pixel", "PSNR (dB)"));
}

std::string sample_section(RunRecords runs) {
  return html_section("Samples", "", for_each_run(runs, [](const RunRecord& run) {
                        std::string html;
                        for (const Json& picture : list_in(run.findings, "samples"))
                          html += html_picture(picture);
                        return html;
                      }));
}

std::string time_section(RunRecords runs) {
  return html_section("Time by worker", "", for_each_run(runs, [](const RunRecord& run) {
                        std::string html;
                        for (const Json& command : list_in(run.provenance, "commands"))
                          html += times_of(command);
                        return html;
                      }));
}

std::string origin_section(RunRecords runs) {
  return html_section("What it was made from", "", for_each_run(runs, origin_of));
}

}  // namespace bitflock
