#include "bitflock/stages/pruning.h"

#include "bitflock/passes/passes.h"
#include "bitflock/prune/choice.h"
#include "bitflock/quant/corrections.h"

namespace bitflock {

void resolve_pruning(StageContext& context) {
  Workspace& work = context.work;
  Settings& settings = work.job.settings;
  if (!context.input().graph.codebooks.empty() || context.inherits_original)
    throw InputError("the model has codebooks; {} the float model instead", work.job.command);
  if (work.handler().training_form(context.input().graph, settings))
    throw InputError("task {} cannot be pruned", settings.text("task"));
  settings.fill("prune.images", std::to_string(std::clamp<std::int64_t>(
                                    (1 << 23) / work.source.pixels(), 32, 1024)));
}

Effort pruning_effort() {
  return {"prune.images", 0, {"watching the channels", "weighing the channels"}};
}

Graph prunable(const Graph& graph) {
  return with_own_biases(with_own_parameters(fold_batch_norm(graph)));
}

Sizes sizes_in(const StageContext& context, const Graph& graph) {
  return Sizes::of({graph, context.input().runtime}, context.work.drawn_slices(1), context.fleet);
}

std::int64_t multiply_adds_in(const StageContext& context, const Graph& graph) {
  return multiply_adds(graph, sizes_in(context, graph));
}

double least_keep(const StageContext& context) {
  const Graph graph = prunable(context.input().graph);
  const Settings& settings = context.settings();
  const double share =
      least_share(graph, sizes_in(context, graph),
                  settings.has("prune.multiple") ? settings.integer("prune.multiple") : 0);
  return std::min(1.0, std::floor(100 * share + 1) / 100);
}

}  // namespace bitflock
