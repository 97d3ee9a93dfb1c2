#include "bitflock/quant/calibrate.h"

#include "bitflock/passes/passes.h"
#include "bitflock/quant/observer.h"

namespace bitflock {
namespace {

constexpr int kLevels = 256;

// In the order of computation, so that the first bad one is the cause of the others.
Names scale_owners(const Graph& graph, const Placement& placement) {
  Names owners = {graph.inputs.front().name};
  for (const Node& node : graph.nodes) owners.push_back(node.outputs[0]);
  std::erase_if(owners, [&](const std::string& name) {
    return !placement.contains(name) || placement.at(name) != name;
  });
  return owners;
}

Extent choose_range(const Histogram& histogram, const CalibrationOptions& options) {
  if (options.calibrator == "percentile") return percentile_range(histogram, options.percentile);
  return (options.calibrator == "entropy" ? entropy_range : mse_range)(histogram, kLevels);
}

}  // namespace

CalibrationOptions CalibrationOptions::of(const Settings& settings) {
  return {settings.text("quant.calibrator"),
          settings.real("quant.percentile"),
          {settings.boolean("quant.per_channel"), settings.boolean("quant.avoid_saturation")}};
}

Graph calibrate(const Model& model, const PlainSlices& slices, const CalibrationOptions& options,
                Fleet& fleet, Progress& progress) {
  const Model folded{fold_batch_norm(model.graph), model.runtime};
  const Placement placement = place_quantizers(folded.graph);
  const Names owners = scale_owners(folded.graph, placement);
  if (owners.empty())
    throw InputError("the model has no Conv, Gemm or MatMul with constant weights to quantize");

  const Observer observer(folded, owners, fleet, progress);
  std::vector<Extent> extents(owners.size());
  if (options.calibrator == "max") {
    extents = observer.extents(slices);
  } else {
    const std::vector<Histogram> histograms = observer.histograms(slices);
    fleet.lanes().for_each(std::ssize(owners), [&](std::int64_t i) {
      extents[i] = choose_range(histograms[i], options);
    });
  }
  Ranges ranges;
  for (std::size_t i = 0; i < owners.size(); ++i) ranges[owners[i]] = extents[i];
  return insert_quantizers(folded.graph, placement, ranges, options.weights);
}

}  // namespace bitflock
