#pragma once

#include "bitflock/exec/executor.h"

namespace bitflock {

/// A graph, and how it is run.
struct Model {
  Graph graph;
  Runtime runtime;
};

/// From a slice's inputs: one for each of the graph's, or images alone. Those go to its main input,
/// and the inputs in which detectors take the images' size, scale and mask are filled in.
Feeds feeds_for(const Graph& graph, const Tensors& inputs);
/// Refuses a model whose network needs an input that does not follow from images.
void require_fed_by_images(const Graph& graph);

/// A model whose weights no longer change, ready to run on slices.
class FixedModel {
 public:
  /// It computes the `wanted` tensors, or the network's outputs if there are none.
  FixedModel(const Model& model, ThreadPool& threads, Names wanted = {});

  Tensors operator()(const Tensors& inputs) const {
    return executor_.run(parameters_, feeds_for(ports_, inputs));
  }

 private:
  Graph ports_;  // only its inputs
  Executor executor_;
  Parameters parameters_;
};

}  // namespace bitflock
