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

std::int64_t multiple_in(const Settings& settings) {
  return settings.has("prune.multiple") ? settings.integer("prune.multiple") : 0;
}

Sizes sizes_in(const StageContext& context, const Graph& graph) {
  return Sizes::of({graph, context.input().runtime}, context.work.drawn_slices(1), context.fleet);
}

std::int64_t multiply_adds_in(const StageContext& context, const Graph& graph) {
  return multiply_adds(graph, sizes_in(context, graph));
}

double least_keep(const StageContext& context) {
  const Graph graph = prunable(context.input().graph);
  const Sizes sizes = sizes_in(context, graph);
  const Couplings couplings = Couplings::of(graph, sizes);
  const Choice least = choose_units(graph, sizes, couplings, std::vector<double>(couplings.units),
                                    0, multiple_in(context.settings()));
  const auto all = static_cast<double>(multiply_adds(graph, sizes));
  const auto left = static_cast<double>(least.multiply_adds);
  return left < all ? std::min(1.0, std::floor(100 * left / all + 1) / 100) : 1;
}

}  // namespace bitflock
