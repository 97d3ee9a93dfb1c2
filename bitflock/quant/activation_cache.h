#pragma once

#include "bitflock/fleet/sharded.h"
#include "bitflock/train/batches.h"
#include "bitflock/train/model.h"

namespace bitflock {

/// Takes samples through a float model and its quantized twin, a few layers at a time, so that
/// those can be worked on without running all that lies before them again. Places count the float
/// model's nodes, and tensors go by its names.
class ActivationCache {
 public:
  /// All that later nodes need of one slice.
  struct Front {
    Feeds exact;
    Feeds rounded;
    Tensors ends;  // for whoever wants to keep the float model's
    Key key{0};    // for random numbers of its own
  };

  /// A part of either model, ready to run on fronts.
  class Part {
   public:
    Part(const Model& model, ThreadPool& threads);
    Tensors operator()(const Feeds& front) const { return executor_.run(parameters_, front); }

   private:
    Executor executor_;
    Parameters parameters_;
  };

  /// It can advance as far as the tensors `ends`.
  ActivationCache(const Model& exact, const Names& ends, const PlainSlices& slices, Fleet& fleet);

  [[nodiscard]] const Graph& graph() const { return exact_.graph; }
  [[nodiscard]] const TrainingBatches& batches() const { return batches_; }
  [[nodiscard]] Sharded<Front>& fronts() { return fronts_; }
  [[nodiscard]] std::size_t end() const { return graph().nodes.size(); }
  [[nodiscard]] std::size_t place_of(const Node& node) const {
    return &node - graph().nodes.data();
  }

  /// The tensors that are made before the place and needed from there on.
  [[nodiscard]] Names crossing(std::size_t place) const;
  /// Those of them that are made from `begin` on.
  [[nodiscard]] Names made_between(std::size_t begin, std::size_t end) const;
  /// What gives the `wanted` tensors in either model, from those that cross the place.
  [[nodiscard]] Model part(const Graph& model, std::size_t place, const Names& wanted) const;

  /// These move the fronts on.
  void advance_exact(std::size_t place);
  void advance_rounded(const Graph& twin, std::size_t place);

 private:
  void advance(const Graph& model, Feeds Front::* side, std::size_t& from, std::size_t to);

  Model exact_;
  Fleet& fleet_;
  TrainingBatches batches_;
  Sharded<Front> fronts_;
  std::size_t exact_place_ = 0;
  std::size_t rounded_place_ = 0;
};

/// The sum of the squared differences, or of the squares if there are no `others`.
double power_between(const Tensors& tensors, const Tensors& others);

/// The names of these tensors after their quantizers, for those that nothing else reads.
Names quantized_names(const Graph& graph, Names tensors);

}  // namespace bitflock
