#pragma once

#include "bitflock/exec/flow.h"
#include "bitflock/fleet/fleet.h"
#include "bitflock/graph/builder.h"
#include "bitflock/targets/target.h"
#include "bitflock/train/task.h"
#include "bitflock/train/trainable.h"

namespace bitflock {

/// Batch normalization that goes on training in a quantized model, with the weights' codes as they
/// will be shipped. Where each filter has a free scale, that takes the running gain in the end.
/// Else the weights are rounded with the gain folded in, and their sums divided by it again.
class LiveNorm {
 public:
  /// For the quantized convolutions of `folded` that give one of the `normalized` tensors. Their
  /// statistics start as those of the samples, so the model starts as it is.
  LiveNorm(const Model& folded, const TensorSet& normalized, const Target& target,
           const PlainSlices& slices, Fleet& fleet, Progress& progress);

  [[nodiscard]] bool empty() const { return layers_.empty(); }
  [[nodiscard]] const Graph& graph() const { return live_; }
  /// From those of the folded model.
  [[nodiscard]] std::vector<Trainable> trainables(std::vector<Trainable> trainable) const;
  /// The folded model, with what a trained `graph()` has learnt.
  [[nodiscard]] Graph fold(const Graph& trained) const;

 private:
  struct Layer {
    std::string output;
    std::string weights;
    std::string scale;
    std::string offset;  // the folded layer's bias
    bool scale_takes_gain;
    std::string gain;
    std::string mean;
    std::string variance;
  };

  /// Without its bias. Returns the name of its sums.
  std::string add_convolution(const Layer& layer, const Node& conv, const Links& links,
                              Builder& builder);
  void build(const Tensors& moments);

  Graph folded_;
  Graph live_;
  std::vector<Layer> layers_;
};

}  // namespace bitflock
