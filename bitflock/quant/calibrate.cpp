#include "bitflock/quant/calibrate.h"

#include <ATen/ops/zeros.h>

#include <cmath>
#include <numeric>

#include "bitflock/passes/passes.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

constexpr int kLevels = 256;

// Runs a model over the samples and looks at its activations.
class Observer {
 public:
  Observer(const Model& model, Names tensors, const PlainSlices& slices, Fleet& fleet,
           Progress& progress)
      : tensors_(std::move(tensors)),
        model_(model, fleet.lanes(), tensors_),
        slices_(slices),
        fleet_(fleet),
        progress_(progress) {}

  [[nodiscard]] std::vector<Extent> extents() const {
    // The lower end is negated, so that one maximum merges both.
    const at::Tensor ends =
        merged<float>("finding ranges", Merge::max, 2, [](auto, auto values, auto row) {
          const Extent extent = kernels::extent_with_zero(values);
          row[0] = 0 - extent.min;
          row[1] = extent.max;
        });
    std::vector<Extent> extents;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      extents.push_back({0 - elements<float>(ends)[2 * i], elements<float>(ends)[2 * i + 1]});
    }
    return extents;
  }

  [[nodiscard]] std::vector<Histogram> histograms(const std::vector<Extent>& extents) const {
    constexpr std::int64_t kRow = Histogram::kBins + 1;  // the last counts all values
    const at::Tensor counts = merged<std::int64_t>(
        "counting values", Merge::add, kRow, [&](auto index, auto values, auto row) {
          kernels::count_nonzero_into_bins(values, extents[index], row.first(Histogram::kBins));
          row.back() = std::ssize(values);
        });
    std::vector<Histogram> histograms;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const auto row = elements<std::int64_t>(counts).subspan(i * kRow, kRow);
      histograms.push_back({extents[i],
                            {row.begin(), row.end() - 1},
                            row.back() - std::reduce(row.begin(), row.end() - 1)});
    }
    return histograms;
  }

 private:
  // Merges over all slices the rows that measure(tensor's index, its values, its row) fills.
  template <class T, class Measure>
  [[nodiscard]] at::Tensor merged(std::string_view activity, Merge merge, std::int64_t row_size,
                                  Measure measure) const {
    const auto measure_slice = [&](const Slice& slice) {
      at::Tensor rows =
          at::zeros({std::ssize(tensors_) * row_size}, c10::CppTypeToScalarType<T>::value);
      const Tensors activations = model_(slice.images);
      for (std::size_t i = 0; i < activations.size(); ++i) {
        const at::Tensor& tensor = activations[i];
        const at::Tensor dense =
            (tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).cpu();
        measure(i, elements<const float>(dense), elements<T>(rows).subspan(i * row_size, row_size));
      }
      return rows;
    };
    at::Tensor total;
    sweep_samples(slices_, fleet_, progress_, activity, [&](const Batch<Slice>& batch) {
      const at::Tensor part = fleet_.sum(batch, measure_slice, merge).cpu();
      if (total.defined()) {
        merge_into(total, part, merge);
      } else {
        total = part;
      }
    });
    return total;
  }

  Names tensors_;
  FixedModel model_;
  const PlainSlices& slices_;
  Fleet& fleet_;
  Progress& progress_;
};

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

  const Observer observer(folded, owners, slices, fleet, progress);
  std::vector<Extent> extents = observer.extents();
  for (std::size_t i = 0; i < owners.size(); ++i) {
    if (std::isfinite(extents[i].max)) continue;
    throw InputError(
        "tensor '{}' is infinite or NaN on the calibration images; check the model's weights, "
        "data.mean "
        "and data.std",
        owners[i]);
  }
  if (options.calibrator != "max") {
    const std::vector<Histogram> histograms = observer.histograms(extents);
    fleet.lanes().for_each(std::ssize(owners), [&](std::int64_t i) {
      extents[i] = choose_range(histograms[i], options);
    });
  }
  Ranges ranges;
  for (std::size_t i = 0; i < owners.size(); ++i) ranges[owners[i]] = extents[i];
  return insert_quantizers(folded.graph, placement, ranges, options.weights);
}

}  // namespace bitflock
