// The part of Stage that makes codebooks.

#include <algorithm>

#include "bitflock/base/activity.h"
#include "bitflock/codebook/clustering.h"
#include "bitflock/codebook/permutation.h"
#include "bitflock/codebook/tuning.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/graph/layers.h"
#include "bitflock/passes/passes.h"
#include "bitflock/run/quantizing.h"
#include "bitflock/run/stage.h"
#include "bitflock/train/phases.h"

namespace bitflock {
namespace {

// Each holds its activations in memory, twice.
constexpr std::int64_t kRefreshImages = 64;

Key clustering_key(const Settings& settings) {
  return Key(settings.integer("seed")).with(Purpose::cluster);
}

void cluster_layers(Phases& phases, const Model& exact, const std::vector<PlannedLayer>& layers,
                    const Workspace& work, Fleet& fleet, Progress& progress) {
  const Settings& settings = work.job.settings;
  const std::int64_t images = settings.integer("codebook.images");
  Tensors covariances;  // from the first layer on that is still to do
  for (std::int64_t index = 0; index < std::ssize(layers); ++index) {
    phases.run(0, [&](Graph graph) {
      if (covariances.empty()) {
        covariances =
            settings.text("codebook.error") == "output"
                ? input_covariances(exact, layers, drawn_slices(work, images), fleet, progress)
                : Tensors(layers.size());
        progress.begin("clustering", std::ssize(layers), index);
        progress.count_in("layers");
      }
      const PlannedLayer& layer = layers[index];
      set_activity(fmt::format("clustering '{}'", layer.label));
      const KMeansOptions options{layer.size.count, settings.integer("codebook.iterations"),
                                  settings.text("codebook.clustering") == "annealed",
                                  clustering_key(settings).with(index + 1)};
      set_codebook(graph, layer.weights,
                   cluster_layer(exact.graph, layer, covariances[index], options, fleet));
      progress.advance(index + 1, "");
      return graph;
    });
  }
  if (!settings.boolean("codebook.refresh")) return;
  phases.run(0, [&](Graph graph) {
    return refresh_statistics(exact, std::move(graph), layers,
                              drawn_slices(work, std::min(images, kRefreshImages)), fleet,
                              progress);
  });
}

// Its weights, and its bias if it has one of its own.
Names parameters_of(const PlannedLayer& layer, const Graph& graph, const Links& links) {
  const std::string bias = own_bias(*links.producer(layer.output), graph, links);
  return bias.empty() ? Names{layer.weights} : Names{layer.weights, bias};
}

}  // namespace

void Stage::plan_codebooks() {
  codebooks_ = bitflock::plan_codebooks(
      input().graph, settings(), [&](const Graph& graph) { return std::ssize(file_of(graph)); });
  for (const std::string& note : codebooks_->notes) progress_.note(note);
  if (!original_) original_ = input();
  frozen_.emplace(input().graph, settings().list<std::string>("train.freeze"));
  for (const PlannedLayer& layer : codebooks_->layers) {
    if (layer.is_exact) frozen_->add(layer.weights);
  }
  work_.job.settings.fill("train.batch_norm", "keep");
  // A classifier's own loss is not relative, and is far larger.
  work_.job.settings.fill("train.layerwise", settings().text("task") == "classify" ? "30" : "1");
  plan(Start::codebook, work_.teacher.value_or(*original_));
}

// The layers behind it are the float model's meanwhile.
Graph Stage::tune_layer(Graph graph, const Graph& exact, const std::vector<PlannedLayer>& layers,
                        std::size_t index, Training training, Journal& journal) {
  const Links links(exact);
  Graph student = graph;
  for (std::size_t later = index + 1; later < layers.size(); ++later) {
    student.codebooks.erase(layers[later].weights);
    for (const std::string& name : parameters_of(layers[later], exact, links))
      student.initializers[name] = exact.initializers.at(name);
  }
  training.student = {student, for_training(input().runtime)};
  const Names names = parameters_of(layers[index], exact, links);
  training.trainable = {};
  for (const std::string& name : names) training.trainable.push_back({name, name == names[0]});
  training.schedule = Schedule::of(settings(), settings().integer("codebook.layer_steps"));
  measure_in_own_sizes(training);
  training.batches.key = training.batches.key.with(static_cast<std::int64_t>(index));
  training.judge = nullptr;
  const Graph tuned = train(training, *work_.task, fleet_, progress_, journal);
  for (const std::string& name : names) graph.initializers[name] = tuned.initializers.at(name);
  graph.codebooks[names[0]] = tuned.codebooks.at(names[0]);
  return graph;
}

Graph Stage::make_codebooks(const CodebookPlan& plan, Training& training,
                            const FrozenLayers& frozen, StageJournal& journal) {
  const std::vector<PlannedLayer> layers = plan.clustered();
  if (layers.empty()) return plan.graph;
  Model exact{plan.graph, input().runtime};
  if (settings().boolean("codebook.permute")) {
    exact.graph = journal.remember("permuted model", [&] {
      return permute_channels(plan, exact.runtime, drawn_slices(work_, 2),
                              clustering_key(settings()).with(0), fleet_, progress_);
    });
  }
  unclustered_ = exact.graph;
  if (training.teacher && !work_.teacher && !inherits_original_)
    training.teacher->graph = exact.graph;

  std::vector<std::size_t> tuned;
  const std::int64_t layer_steps = settings().integer("codebook.layer_steps");
  const Links links(exact.graph);
  for (std::size_t index = 0; index < layers.size() && layer_steps > 0; ++index) {
    if (!frozen.contains(*links.producer(layers[index].output), layers[index].weights))
      tuned.push_back(index);
  }
  const std::int64_t steps = training.schedule.steps;
  Phases phases(exact.graph, std::ssize(tuned) * layer_steps + steps, fleet_, journal);
  cluster_layers(phases, exact, layers, work_, fleet_, progress_);
  for (const std::size_t index : tuned) {
    phases.run(layer_steps, [&](Graph graph) {
      return tune_layer(std::move(graph), exact.graph, layers, index, training, phases);
    });
  }
  if (steps > 0) {
    phases.run(steps, [&](Graph graph) {
      Graph trained = train_in_float({graph, exact.runtime}, training, frozen, phases);
      // Labels or another teacher may rightly lead away from the float model.
      if (training.teacher_share < 1 || work_.teacher ||
          !is_worse(trained, graph, exact, *work_.task, drawn_slices(work_, kRefreshImages),
                    fleet_))
        return trained;
      progress_.note(
          "warning: fine-tuning did harm, so the model from before it is kept; try a lower "
          "train.lr");
      return graph;
    });
  }
  return phases.graph();
}

}  // namespace bitflock
