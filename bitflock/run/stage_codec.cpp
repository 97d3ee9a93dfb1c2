// The part of Stage that trains a codec.

#include <algorithm>

#include "bitflock/codec/distributions.h"
#include "bitflock/codec/tables.h"
#include "bitflock/run/stage.h"
#include "bitflock/zoo/codecs.h"

namespace bitflock {
namespace {

bool is_trained(const Graph& codec) { return codec.metadata.contains(kTablesKey); }

}  // namespace

void Stage::plan_codec() {
  Training& training = plan(Start::codec, input());
  if (training.schedule.steps == 0 && !follows_another_ && !is_trained(input().graph))
    throw InputError("{} has no weights yet, so it needs at least one step of training",
                     work_.job.model);
  training.student = {training_form(input().graph), for_training(input().runtime)};
  Names names = codec_parameters(input().graph);
  const Node none{.name = "."};
  for (const std::string& pattern : settings().list<std::string>("train.freeze")) {
    const auto is_named = [&](const std::string& name) { return names_layer(pattern, none, name); };
    if (std::erase_if(names, is_named) == 0)
      throw InputError(
          "train.freeze: '{}' matches none of the codec's weights that are left, such as g_a or "
          "h_s.0",
          pattern);
  }
  if (names.empty()) throw InputError("train.freeze leaves no weight to train");
  for (const std::string& name : names)
    training.trainable.push_back({name, name.ends_with(".weight")});
}

Graph Stage::learnt_codec(const Graph& trained) const {
  Graph graph = input().graph;
  for (const std::string& name : codec_parameters(graph))
    graph.initializers[name] = trained.initializers.at(name);
  return with_tables(with_fitted_quantiles(std::move(graph)));
}

Graph Stage::train_codec(const Training& training, StageJournal& journal) {
  if (training.schedule.steps == 0) return input().graph;
  return learnt_codec(train(training, *work_.task, fleet_, progress_, journal));
}

void Stage::score_codecs(const std::string& bytes, Outcome& outcome) {
  outcome.metrics = work_.score(as_shipped(bytes), std::nullopt, fleet_, progress_);
  if (is_trained(input().graph))
    outcome.baseline = work_.score(input(), std::nullopt, fleet_, progress_);
}

}  // namespace bitflock
