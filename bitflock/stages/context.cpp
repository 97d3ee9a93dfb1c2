#include "bitflock/stages/context.h"

#include "bitflock/exec/quantizer.h"
#include "bitflock/passes/passes.h"
#include "bitflock/quant/half_parts.h"
#include "bitflock/quant/node_units.h"
#include "bitflock/targets/fixed_sizes.h"
#include "bitflock/targets/target.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/zoo/darknet.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

// Those of the graph if it is quantized, else of the settings. A few narrow layers do not count.
int usual_bits(const Graph& graph, const Settings& settings) {
  std::vector<int> widths;
  for (const Node& node : graph.nodes) {
    if (node.op == kQuantizer) widths.push_back(QuantizerSpec::of(node).bits());
  }
  if (widths.empty())
    return static_cast<int>(
        std::min(settings.integer("quant.weight_bits"), settings.integer("quant.activation_bits")));
  std::ranges::sort(widths);
  return widths[widths.size() / 4];
}

}  // namespace

StageContext StageContext::open(const Job& job, const std::optional<Handover>& earlier,
                                Inputs& inputs, Progress& progress) {
  const auto file =
      earlier ? std::optional(ModelFile{earlier->graph, earlier->size_bytes}) : std::nullopt;
  StageContext context{Workspace::open(job, inputs, progress, file), inputs.fleet(), progress,
                       inputs, earlier};
  const Graph& graph = context.input().graph;
  context.input_is_quantized = is_quantized(graph) || (earlier && earlier->quantized);
  context.bits = earlier && earlier->bits ? *earlier->bits : usual_bits(graph, context.settings());
  if (earlier && earlier->original && !job.role.teaches) {
    context.inherits_original = true;
    context.original =
        context.work.source.counterpart(*earlier->original, "the float model", context.fleet);
  }
  return context;
}

std::optional<Model> StageContext::reference() const {
  if (work.job.role.teaches) return std::nullopt;
  return work.teacher ? work.teacher : original;
}

bool StageContext::starts_untrained() const {
  const auto trained = input().graph.metadata.find(kTrainedLayersKey);
  return (!earlier && work.job.model.starts_with(kZooPrefix) && !settings().has("zoo.weights")) ||
         (trained != input().graph.metadata.end() && trained->second == "0");
}

void StageContext::require_float_input(std::string_view advice) const {
  if (!input_is_quantized) return;
  if (earlier)
    throw InputError("the model is quantized already; put {} before calibrate and qat",
                     work.job.command);
  throw InputError("model '{}' is quantized already; {}", work.job.model, advice);
}

std::string StageContext::file_of(Graph graph) const {
  write_metadata(graph, settings(), work.source.classes);
  if (!is_quantized(graph)) return serialize_onnx(freeze(std::move(graph)));
  const Target& target = Target::of(settings());
  if (target.takes_node_units)
    graph = with_fixed_sizes(with_node_units(std::move(graph), target), settings());
  if (target.is_strongly_typed) {
    constexpr std::int64_t kImages = 32;
    graph = with_half_parts({std::move(graph), input().runtime}, work.drawn_slices(kImages), fleet);
  }
  if (target.last_opset) graph = without_later_opsets(std::move(graph), *target.last_opset);
  return serialize_onnx(freeze(std::move(graph), target.quantizes_weights_itself));
}

Model StageContext::model_in(const std::string& bytes) const {
  const std::string source = "the result of " + work.job.command;
  return {import_graph(parse_onnx(bytes, source), source), input().runtime};
}

double StageContext::score_on(const Samples& samples, const Model& model,
                              const std::optional<Model>& compared) const {
  Progress silence;
  return evaluate({model}, compared, *work.task, work.slices(samples), fleet, silence)
      .models[0]
      .front()
      .second;
}

}  // namespace bitflock
