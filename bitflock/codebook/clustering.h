#pragma once

#include "bitflock/codebook/kmeans.h"
#include "bitflock/codebook/plan.h"
#include "bitflock/data/slices.h"
#include "bitflock/train/model.h"

namespace bitflock {

/// For each layer, how the inputs that one block multiplies vary together, at each place in a
/// filter: [groups * places, length, length]. It is undefined where the layer is not of a kind for
/// which that is known. No activation outlives its slice.
Tensors input_covariances(const Model& model, const std::vector<PlannedLayer>& layers,
                          const PlainSlices& slices, Fleet& fleet, Progress& progress);

/// The layer's filters as they are clustered, and their lengths if it has a gain to take those.
std::pair<at::Tensor, at::Tensor> filters_to_cluster(const Graph& graph, const PlannedLayer& layer);

/// With `covariance` it minimises the error of the layer's output, else that of its weights.
Codebook cluster_layer(const Graph& graph, const PlannedLayer& layer, const at::Tensor& covariance,
                       const KMeansOptions& options, Fleet& fleet);

/// Layer after layer, moves gains and biases until each channel has the mean and the variance that
/// it has in the `exact` model, as batch normalization with fresh statistics would.
Graph refresh_statistics(const Model& exact, Graph clustered,
                         const std::vector<PlannedLayer>& layers, const PlainSlices& slices,
                         Fleet& fleet, Progress& progress);

/// The plan's graph, with its channels in the order in which its blocks are easiest to cluster. It
/// computes what it did, which is checked on the `probe`'s first slice.
Graph permute_channels(const CodebookPlan& plan, const Runtime& runtime, const PlainSlices& probe,
                       Key key, Fleet& fleet, Progress& progress);

}  // namespace bitflock
