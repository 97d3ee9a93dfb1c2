#include "bitflock/run/outside_scores.h"

#include <ATen/ops/replication_pad2d.h>

#include "bitflock/codec/image_coder.h"
#include "bitflock/codec/quality.h"
#include "bitflock/graph/flow.h"
#include "bitflock/quant/insert.h"
#include "bitflock/run/codec.h"
#include "bitflock/run/outside_runtime.h"
#include "bitflock/train/evaluate.h"

namespace bitflock {
namespace {

// No runtime writes coded files, so there is no bpp, only what the file's likelihoods expect.
Metrics score_whole_image(const Graph& codec, const Image& image, const OutsideRuntime& runtime) {
  const CodecCuts cuts = CodecCuts::of(codec);
  const std::int64_t multiple = side_multiple(codec_kind(codec));
  const auto missing = [&](std::int64_t side) { return (multiple - side % multiple) % multiple; };
  const at::Tensor original = tensor_of(image);
  const at::Tensor padded =
      at::replication_pad2d(original, {0, missing(image.width), 0, missing(image.height)});
  const Names names = codec.output_names();
  const Tensors outputs = runtime.run({{cuts.image, padded}}, names);
  at::Tensor drawn;
  double bits = 0;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] == cuts.reconstruction) {
      drawn = outputs[i].slice(2, 0, image.height).slice(3, 0, image.width);
    } else {
      bits -= outputs[i].log2().sum(at::kDouble).item<double>();
    }
  }
  drawn = drawn.nan_to_num().clamp(0, 1).mul(255).round().div(255);
  Metrics metrics = {{"psnr", psnr(drawn, original)}};
  if (std::min(image.height, image.width) >= kLeastSsimSide)
    metrics.emplace_back("ms_ssim", ms_ssim(drawn, original).item<double>());
  metrics.emplace_back("estimated_bpp", bits / static_cast<double>(image.height * image.width));
  return metrics;
}

}  // namespace

Metrics score_outside(const Workspace& work, Fleet& fleet, Progress& progress) {
  const OutsideRuntime runtime;
  const Model& model = work.subject.model;
  const Samples& samples = work.data.scoring;
  if (is_codec(model.graph)) {
    Metrics metrics = mean_over_images(
        samples, [&](const Image& image) { return score_whole_image(model.graph, image, runtime); },
        "scoring", fleet, progress);
    metrics.emplace_back("images", samples.size());
    return metrics;
  }
  // As in the run: qat compares a file that was quantized already with itself in float.
  std::optional<Model> original = work.teacher;
  if (original && is_quantized(original->graph))
    original->graph = remove_quantizers(original->graph);
  const Names wanted = network_outputs(model.graph);
  return evaluate_forward(
      [&](const Tensors& inputs) { return runtime.run_slice(model, inputs, wanted); }, original,
      *work.task, work.slices(samples), fleet, progress);
}

}  // namespace bitflock
