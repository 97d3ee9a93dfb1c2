#pragma once

#include <string>
#include <utility>
#include <vector>

#include "bitflock/data/samples.h"
#include "bitflock/exec/executor.h"

namespace bitflock {

/// Named figures, in the order in which they are shown.
using Metrics = std::vector<std::pair<std::string, double>>;

/// Sums over images, from which metrics are computed. Those of two slices add up element by
/// element.
using Tally = std::vector<double>;

/// What a model is for: its losses, its metrics, and how its outputs are read.
/// Losses are summed over a slice's images; the loop divides by the batch.
class Task {
 public:
  virtual ~Task() = default;

  /// The tensors that the losses read.
  [[nodiscard]] virtual Names loss_tensors(const Graph& graph) const = 0;
  [[nodiscard]] virtual at::Tensor label_loss(const Tensors& tensors, const Slice& slice) const = 0;
  [[nodiscard]] virtual at::Tensor teacher_loss(const Tensors& tensors,
                                                const Tensors& teachers) const = 0;

  /// From the graph's outputs. `reference` holds those of the float model, or nothing.
  [[nodiscard]] virtual Tally tally(const Tensors& outputs, const Tensors& reference,
                                    const Slice& slice) const = 0;
  /// The most important comes first, and higher is better.
  [[nodiscard]] virtual Metrics metrics(const Tally& total) const = 0;

  /// For each image, a JSON object that says what the model saw in it. Empty if the task cannot
  /// read the outputs.
  [[nodiscard]] virtual std::vector<std::string> describe(const Graph& graph,
                                                          const Tensors& outputs) const = 0;
};

/// A graph with one input, and how it is run.
struct Model {
  Graph graph;
  Runtime runtime;
};

/// A model whose weights no longer change, ready to run on slices.
class FixedModel {
 public:
  /// It computes the `wanted` tensors, or the outputs if there are none.
  FixedModel(const Model& model, Lanes& lanes, Names wanted = {})
      : input_(model.graph.inputs.front().name),
        executor_(model.graph, model.runtime, {.wanted = std::move(wanted)}),
        parameters_(executor_.prepare(lanes)) {}

  Tensors operator()(const at::Tensor& images) const {
    return executor_.run(parameters_, {{input_, images}});
  }

 private:
  std::string input_;
  Executor executor_;
  Parameters parameters_;
};

}  // namespace bitflock
