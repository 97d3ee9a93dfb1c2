#include "bitflock/report/run_page.h"

#include <fmt/ranges.h>

#include "bitflock/report/charts.h"
#include "bitflock/report/page.h"
#include "bitflock/report/sections.h"
#include "bitflock/train/metrics.h"

namespace bitflock {
namespace {

std::optional<double> number_in(const Json& figures, const std::string& name) {
  if (!figures.contains(name) || !figures[name].is_number()) return std::nullopt;
  return figures[name].get<double>();
}

std::string cell(const Json& figures, const std::string& name) {
  const std::optional<double> value = number_in(figures, name);
  return value ? figure_text(name, *value) : "-";
}

std::string grouped(std::int64_t number) { return fmt::format("{}", fmt::group_digits(number)); }

// In the order in which they first appear.
Names metric_names(RunRecords runs) {
  Names names;
  for (const RunRecord& run : runs) {
    for (const auto& item : run.summary.at("metrics").items()) {
      if (!item.value().is_object() && std::ranges::count(names, item.key()) == 0)
        names.push_back(item.key());
    }
  }
  return names;
}

Metrics figures_in(const Json& summary, const char* key) {
  return metrics_in(summary.value(key, Json::object()));
}

std::string change_in(const RunRecord& run, const std::string& name) {
  return change_text(name, figures_in(run.summary, "baseline"), figures_in(run.summary, "metrics"),
                     figures_in(run.summary, "sampling_error"));
}

std::string before_and_after(const RunRecord& run) {
  const Json stages = run.stages();
  const Json& baseline = run.summary.at("baseline");
  std::vector<Names> rows = {{"", "before"}};
  for (const Json& stage : stages)
    rows[0].push_back(stages.size() > 1 ? "after " + stage.value("stage", "") : "after");
  rows[0].emplace_back("change");
  for (const std::string& name : metric_names({&run, 1})) {
    Names& row = rows.emplace_back(Names{label_of(name), cell(baseline, name)});
    for (const Json& stage : stages) row.push_back(cell(stage.at("metrics"), name));
    row.push_back(change_in(run, name));
  }
  Names& sizes =
      rows.emplace_back(Names{"size (bytes)", grouped(run.summary["baseline_size_bytes"])});
  for (const Json& stage : stages) sizes.push_back(grouped(stage.at("size_bytes")));
  sizes.push_back(
      size_change_text(run.summary["baseline_size_bytes"], run.summary.at("size_bytes")));
  const std::int64_t macs = run.summary.value("macs", std::int64_t{0});
  if (const std::int64_t all = run.summary.value("baseline_macs", macs); macs != all) {
    Names& row = rows.emplace_back(Names{"multiply-adds", grouped(all)});
    for (const Json& stage : stages) row.push_back(grouped(stage.value("macs", macs)));
    row.push_back(size_change_text(all, macs));
  }
  for (const auto& [cpu, factor] : figures_in(run.summary, "expected_speedup")) {
    Names& row = rows.emplace_back(Names{"expected speed-up, " + cpu, "1.00"});
    for (const Json& stage : stages)
      row.push_back(figure_text(cpu, figures_in(stage, "expected_speedup")));
    row.emplace_back();
  }
  return html_table(rows);
}

// The result in one sentence.
std::string verdict_of(const RunRecord& run) {
  const Names names = metric_names({&run, 1});
  if (run.summary.at("status") != "done" || run.summary.at("size_bytes") == 0) return "";
  Names parts;
  if (!names.empty() && names[0] != "images") {
    const std::string change = change_in(run, names[0]);
    parts.push_back(fmt::format("{} is {}{}", label_of(names[0]),
                                cell(run.summary["metrics"], names[0]),
                                change.empty() ? "" : ", a change of " + change));
  }
  const double before = run.summary.at("baseline_size_bytes");
  if (before > 0)
    parts.push_back(fmt::format("the file has {:.2f} of the original's size",
                                run.summary["size_bytes"].get<double>() / before));
  Names speeds;
  for (const auto& [cpu, factor] : figures_in(run.summary, "expected_speedup"))
    speeds.push_back(fmt::format("{:.2f} with {}", factor, cpu));
  if (!speeds.empty())
    parts.push_back(fmt::format("its expected speed-up is {}", fmt::join(speeds, " and ")));
  return html_element("p", fmt::format("Verdict: {}.", fmt::join(parts, "; ")));
}

std::string class_table(const RunRecord& run) {
  const Json after = run.summary.at("metrics").value("classes", Json::object());
  const Json before = run.summary.at("baseline").value("classes", Json::object());
  std::vector<Names> rows = {{"class"}};
  for (const auto& entry : after.items()) {
    Names& row = rows.emplace_back(Names{entry.key()});
    for (const auto& figure : after.front().items()) {
      row.push_back(cell(before.value(entry.key(), Json::object()), figure.key()));
      row.push_back(cell(entry.value(), figure.key()));
      if (rows.size() == 2)
        rows[0].insert(rows[0].end(), {label_of(figure.key()) + " before", "after"});
    }
  }
  return html_details("Each class", html_table(rows));
}

// Quality over size: of the file, or of what a codec writes.
std::string trade_chart(RunRecords runs) {
  const Names names = metric_names(runs);
  if (names.empty() || names[0] == "images") return "";
  const bool codes = names[0] == "bpp";
  const std::string quality = codes ? "psnr" : names[0];
  std::vector<Series> series;
  for (const RunRecord& run : runs) {
    const Json& metrics = run.summary["metrics"];
    const auto size =
        codes ? number_in(metrics, "bpp") : run.summary.at("size_bytes").get<double>() / 1000;
    const auto score = number_in(metrics, quality);
    Series& own = series.emplace_back(Series{run.name});
    if (size && score) own.points = {{*size, *score}};
  }
  return line_chart(series, codes ? "bits per pixel" : "size (kB)", label_of(quality));
}

std::string differing_settings(RunRecords runs) {
  std::vector<Names> rows = {{"setting"}};
  const auto add = [&](std::string_view key, const auto& of_stage) {
    Names row = {std::string(key)};
    for (const RunRecord& run : runs) {
      Names values;
      for (const Recipe::Stage& stage : run.recipe.stages) values.push_back(of_stage(run, stage));
      if (std::set(values.begin(), values.end()).size() == 1) values.resize(1);
      row.push_back(fmt::format("{}", fmt::join(values, ", then ")));
    }
    if (std::set(row.begin() + 1, row.end()).size() > 1) rows.push_back(row);
  };
  add("stages", [](const RunRecord&, const Recipe::Stage& stage) { return stage.name; });
  add("model", [](const RunRecord& run, const Recipe::Stage&) { return run.recipe.model; });
  add("data", [](const RunRecord& run, const Recipe::Stage&) { return run.recipe.data; });
  for (const SettingSpec& spec : setting_specs()) {
    add(spec.key, [&](const RunRecord&, const Recipe::Stage& stage) {
      return stage.settings.has(spec.key) ? stage.settings.spelled(spec.key) : "-";
    });
  }
  for (const RunRecord& run : runs) rows[0].push_back(run.name);
  return html_section("Settings that differ", "", html_table(rows));
}

// Means over neighbours, which keep a long run's curve readable.
Series curve_of(const std::string& name, std::span<const Json> steps, const char* key) {
  constexpr std::size_t kMostPoints = 250;
  const std::size_t width = (steps.size() + kMostPoints - 1) / kMostPoints;
  Series series{name};
  for (std::size_t first = 0; first < steps.size(); first += width) {
    const auto group = steps.subspan(first, std::min(width, steps.size() - first));
    auto& [x, y] = series.points.emplace_back(0, 0);
    for (const Json& step : group) {
      x += step.at("step").get<double>() / static_cast<double>(group.size());
      y += step.value(key, 0.0) / static_cast<double>(group.size());
    }
  }
  return series;
}

// Each kind of stage has its own loss, and so its own chart.
std::string training_section(RunRecords runs) {
  Names kinds;
  std::map<std::string, std::vector<std::vector<Json>>> steps;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    for (const Json& step : runs[i].steps) {
      const std::string kind = step.value("stage", runs[i].summary.value("command", ""));
      if (steps.try_emplace(kind, runs.size()).second) kinds.push_back(kind);
      steps[kind][i].push_back(step);
    }
  }
  std::string html;
  for (const std::string& kind : kinds) {
    if (kinds.size() > 1) html += html_element("h3", kind);
    for (const auto& [key, label] : {std::pair{"loss", "loss"}, {"lr", "learning rate"}}) {
      std::vector<Series> series;
      for (std::size_t i = 0; i < runs.size(); ++i)
        series.push_back(curve_of(runs.size() > 1 ? runs[i].name : "", steps[kind][i], key));
      html += line_chart(series, "step", label);
    }
  }
  return html_section("Training", "", html);
}

std::string class_list(const RunRecord& run) {
  constexpr std::size_t kShown = 30;
  const Names names = run.findings.value("classes", Names{});
  if (names.empty()) return "";
  const std::string heading = fmt::format("{} classes", names.size());
  const std::string list = fmt::format("{}", fmt::join(names, ", "));
  return names.size() > kShown ? html_details(heading, html_element("p", list))
                               : html_element("p", heading + ": " + list);
}

std::string results_of(const RunRecord& run) {
  const auto short_name = [](const std::string& path) {
    return fs::path(path).filename().string();
  };
  std::string about = fmt::format("{} of {} on {}: {}", fmt::join(run.recipe.stage_names(), ", "),
                                  short_name(run.recipe.model), short_name(run.recipe.data),
                                  run.summary.value("status", ""));
  if (run.summary.value("steps", 0) > 0)
    about +=
        fmt::format(", after {} steps at {:.1f} images a second", run.summary.value("steps", 0),
                    run.summary.value("images_per_second", 0.0));
  return verdict_of(run) + html_element("p", about) + class_list(run) +
         html_section("Before and after", "", before_and_after(run) + class_table(run));
}

std::string failures_of(RunRecords runs) {
  std::string html;
  for (const RunRecord& run : runs) {
    if (!run.summary.contains("error")) continue;
    const std::string error = run.summary["error"];
    html += html_element("p", runs.size() > 1 ? fmt::format("{}: {}", run.name, error) : error);
  }
  return html_section("Failed, and made no model", "", html);
}

template <class Work>
auto reading(RunRecords runs, Work work) {
  try {
    return work();
  } catch (const Json::exception& error) {
    Names folders;
    for (const RunRecord& run : runs) folders.push_back(run.folder);
    throw InputError("a JSON file in '{}' is not as a run writes it: {}",
                     fmt::join(folders, "' or '"), error.what());
  }
}

}  // namespace

std::vector<Names> overview_of(const std::vector<RunRecord>& runs) {
  return reading(runs, [&] {
    const Names names = metric_names(runs);
    std::vector<Names> rows = {{"run", "status"}};
    for (const std::string& name : names) rows[0].push_back(label_of(name));
    rows[0].insert(rows[0].end(), {"steps", "size (bytes)"});
    for (const RunRecord& run : runs) {
      Names& row = rows.emplace_back(Names{run.name, run.summary.at("status")});
      for (const std::string& name : names) row.push_back(cell(run.summary["metrics"], name));
      row.insert(row.end(), {run.summary.at("steps").dump(), run.summary.at("size_bytes").dump()});
    }
    return rows;
  });
}

std::string page_of_runs(const std::vector<RunRecord>& runs, const std::string& first) {
  return reading(runs, [&] {
    const bool is_alone = runs.size() == 1;
    std::string body = failures_of(runs) + first;
    if (is_alone) {
      body += results_of(runs[0]) + (first.empty() ? rate_section(runs[0]) : "");
    } else {
      body += html_section("Results", "",
                           html_table(overview_of(runs)) + trade_chart(runs) +
                               for_each_run(runs,
                                            [](const RunRecord& run) {
                                              return class_list(run) + before_and_after(run) +
                                                     class_table(run);
                                            })) +
              differing_settings(runs);
    }
    body += search_section(runs) + width_section(runs) + latency_section(runs) +
            training_section(runs) + layer_section(runs) + range_section(runs) +
            sample_section(runs) + time_section(runs) + origin_section(runs);
    return html_page(is_alone ? runs[0].name : fmt::format("{} runs", runs.size()), body);
  });
}

}  // namespace bitflock
