#include "bitflock/stages/quantizing.h"

#include <fmt/ranges.h>

#include "bitflock/passes/passes.h"
#include "bitflock/quant/gates.h"
#include "bitflock/quant/integer_only.h"
#include "bitflock/quant/respell.h"
#include "bitflock/quant/violations.h"
#include "bitflock/stages/judge.h"
#include "bitflock/targets/fixed_sizes.h"
#include "bitflock/tasks/metadata.h"

namespace bitflock {
namespace {

Model folded_model(const Workspace& work) {
  return {fold_batch_norm(work.source.model.graph), work.source.model.runtime};
}

// Without the corrections that move weights singly, which would undo a codebook.
QuantOptions options_for(const Graph& graph, const Settings& settings, Progress& progress) {
  QuantOptions options = QuantOptions::of(settings);
  if (graph.codebooks.empty()) return options;
  if (options.equalize == true || options.constrain_weights == true ||
      options.rounding.value_or("nearest") != "nearest") {
    progress.note(
        "warning: the model keeps its codebooks, so quant.equalize, quant.constrain_weights and "
        "quant.rounding have no effect");
  }
  options.equalize = options.constrain_weights = options.for_speed = false;
  options.rounding = "nearest";
  return options;
}

// Refuses bit widths and `quant.layers` that do not fit the target or the float model.
void check_precisions(const Workspace& work) {
  const Settings& settings = work.job.settings;
  Precisions::of(
      settings.list<std::string>("quant.layers").empty() ? Graph{} : folded_model(work).graph,
      settings);
}

// Refuses the settings that a model which is quantized already cannot follow, or names them if they
// are a recipe's.
void check_what_stays(const Workspace& work, Progress& progress) {
  const Settings& settings = work.job.settings;
  const Settings defaults;
  for (const char* key : {"quant.weight_bits", "quant.activation_bits", "quant.layers",
                          "quant.per_channel", "quant.rounding"}) {
    if (settings.find(key) == defaults.find(key)) continue;
    const std::string idle =
        fmt::format("the model is quantized already, so {} has no effect", key);
    if (work.job.given.contains(key))
      throw InputError("{}; leave it out, or give the float model", idle);
    progress.note("warning: " + idle);
  }
  const std::size_t violations =
      find_violations(work.source.model.graph, QuantOptions::of(settings)).size();
  if (violations == 0) return;
  progress.note(
      fmt::format("note: the model keeps its quantizers, which break the rules of quant.target={} "
                  "in {} place(s); 'bitflock inspect' lists them",
                  settings.text("quant.target"), violations));
}

// Refuses, before any work, what the target's file cannot hold.
void check_format(const Workspace& work, Progress& progress) {
  const Settings& settings = work.job.settings;
  const QuantOptions options = QuantOptions::of(settings);
  const Writer* format = options.target.own_format();
  if (options.target.takes_node_units) with_fixed_sizes(work.source.model.graph, settings);
  if (format == nullptr) return;
  Graph graph = work.source.model.graph;
  if (!is_quantized(graph)) {
    graph = with_unit_norms(folded_model(work).graph);
    if (const Names floats = without_integer_kernel(graph); !floats.empty())
      progress.note(fmt::format("note: {} has no integer kernel for {}, which will run in float",
                                options.target.name, fmt::join(floats, ", ")));
    graph = with_any_scales(graph, Precisions::of(graph, settings), options);
  }
  format->write(graph, "", settings);
}

}  // namespace

void resolve_quantizing(StageContext& context) {
  if (!context.input_is_quantized) {
    if (!context.original) context.original = context.input();
    check_precisions(context.work);
  } else if (!context.earlier) {
    check_what_stays(context.work, context.progress);
  }
  check_format(context.work, context.progress);
  resolve_judging(context);
}

std::vector<Effort> calibration_efforts() {
  return {{"quant.images", 0, {"finding ranges", "counting values", "correcting layers"}},
          {"quant.rounding_steps", 2, {"learning the rounding"}}};
}

Judged calibrate(const Workspace& work, const std::function<Verdict(const Graph&)>& judge,
                 Fleet& fleet, Progress& progress) {
  const Settings& settings = work.job.settings;
  Model model = folded_model(work);
  CalibrationContext context{work.drawn_slices(settings.integer("quant.images")),
                             work.task->loss_tensors(model.graph),
                             options_for(model.graph, settings, progress),
                             fleet,
                             progress,
                             *work.task};
  model.graph = respelled(model, context);
  // Elsewhere float layers mend this.
  if (context.options.target.integer_only && context.options.equalize != false) {
    if (std::optional<Graph> gated = with_gate_filters(model, settings, context)) {
      model.graph = std::move(*gated);
      context.options.equalize = true;
    }
  }
  const Planner planner(model, Precisions::of(model.graph, settings), context);
  Calibration calibration(model, planner.fastest(), context);
  if (!judge) return {calibration.finished(planner.fastest())};
  // A large image shows as much as several small ones.
  const bool guards = !settings.has("quant.max_drop");
  const std::int64_t images = settings.integer("quant.ranking_images");
  const std::int64_t enough = std::max<std::int64_t>(4, (1 << 23) / work.source.pixels());
  return quantize_within({guards ? "quant.guard" : "quant.max_drop",
                          guards ? std::min(images, enough) : images, judge},
                         calibration, planner);
}

Latency expected_latency(const Workspace& work, const Graph& graph, Fleet& fleet) {
  const Target& target = Target::of(work.job.settings);
  const PlainSlices slices = work.drawn_slices(1);
  if (target.costs.empty() || slices.samples.size() == 0) return {};
  const bool has_codes = is_quantized(graph);
  const Model plain{has_codes ? remove_quantizers(graph) : fold_batch_norm(graph),
                    work.source.model.runtime};
  const Timetable timetable(plain.graph, Sizes::of(plain, slices, fleet), target);
  const TensorSet integer = has_codes ? timetable.integer_in(graph) : TensorSet{};
  Latency latency;
  for (const CostTable& costs : target.costs) {
    const double own = latency.milliseconds.emplace_back(timetable.milliseconds(integer, costs));
    latency.speedups.emplace_back(costs.cpu,
                                  std::round(100 * timetable.milliseconds({}, costs) / own) / 100);
  }

  const auto table_by = [&](std::string Timetable::Entry::* key) {
    std::map<std::string, std::array<double, 2>> sums;
    for (const std::size_t side : {0, 1}) {
      for (const auto& entry :
           timetable.entries(side == 0 ? TensorSet{} : integer, target.costs.front()))
        sums[entry.*key].at(side) += entry.milliseconds;
    }
    std::vector<Json> rows;
    for (const auto& [name, own] : sums)
      rows.push_back({{"name", name}, {"before", own[0]}, {"after", own[1]}});
    std::ranges::stable_sort(rows, std::greater(),
                             [](const Json& row) { return row["after"].get<double>(); });
    constexpr std::size_t kShown = 20;
    rows.resize(std::min(rows.size(), kShown));
    return rows;
  };
  latency.tables = {{"kinds", table_by(&Timetable::Entry::kind)},
                    {"nodes", table_by(&Timetable::Entry::node)}};
  return latency;
}

std::vector<Damage> rank_layers(const Workspace& work, Fleet& fleet, Progress& progress) {
  const Settings& settings = work.job.settings;
  const PlainSlices slices = work.drawn_slices(settings.integer("quant.ranking_images"));
  Model model = is_quantized(work.source.model.graph) ? work.source.model : folded_model(work);
  const Graph plain = remove_quantizers(model.graph);
  if (slices.samples.size() == 0 || quantizable_layers(plain).empty()) return {};
  const Names ends = work.task->loss_tensors(plain);
  if (!is_quantized(model.graph)) {
    QuantOptions options = QuantOptions::of(settings);
    options.equalize = options.equalize.value_or(false);
    options.correct_bias = false;
    options.rounding = "nearest";
    const Precisions precisions = Precisions::of(model.graph, settings);
    model.graph =
        Calibration(model, precisions, {slices, ends, options, fleet, progress, *work.task})
            .plain(precisions);
  }
  return rank_layers(model, ends, std::bind_front(&Task::parts, work.task.get()), slices, fleet,
                     progress);
}

}  // namespace bitflock
