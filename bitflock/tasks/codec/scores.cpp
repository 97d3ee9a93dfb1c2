#include <ATen/ops/replication_pad2d.h>

#include "bitflock/codec/image_coder.h"
#include "bitflock/codec/quality.h"
#include "bitflock/data/each_image.h"
#include "bitflock/targets/outside_runtime.h"
#include "bitflock/tasks/codec/codec.h"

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

Metrics score_image(const Image& original, const Image& decoded, std::size_t bytes) {
  const at::Tensor before = tensor_of(original);
  const at::Tensor after = tensor_of(decoded);
  Metrics metrics = {{"bpp", 8 * static_cast<double>(bytes) /
                                 static_cast<double>(original.height * original.width)},
                     {"psnr", psnr(after, before)}};
  if (std::min(original.height, original.width) >= kLeastSsimSide)
    metrics.emplace_back("ms_ssim", ms_ssim(after, before).item<double>());
  return metrics;
}

Metrics mean_over_images(const Samples& samples, const std::function<Metrics(const Image&)>& score,
                         std::string_view activity, Fleet& fleet, Progress& progress) {
  Metrics sums;
  std::map<std::string, double> counts;
  const auto add = [&](std::int64_t, const std::string& packed) {
    for (const auto& [name, value] : Json::parse(packed).get<Metrics>()) {
      if (counts[name]++ == 0) sums.emplace_back(name, 0);
      std::ranges::find(sums, name, &Metrics::value_type::first)->second += value;
    }
  };
  make_and_write(
      samples.size(), activity,
      [&](std::int64_t index) { return Json(score(samples.image(index))).dump(); }, add, fleet,
      progress);
  return Json::parse(fleet.once([&] {
           for (auto& [name, sum] : sums) sum /= counts.at(name);
           return Json(sums).dump();
         }))
      .get<Metrics>();
}

Metrics score_codec(const ScoreRequest& request) {
  using Clock = std::chrono::steady_clock;
  const Samples& samples = request.slices.samples;
  const ImageCoder coder(request.model, request.fleet.threads());
  const auto score = [&](const Image& image) {
    if (request.outside != nullptr)
      return score_whole_image(request.model.graph, image, *request.outside);
    ThreadPool own(1);
    const Clock::time_point began = Clock::now();
    const ImageCoder::Encoded encoded = coder.encode(image, own);
    const Clock::time_point written = Clock::now();
    const Image decoded =
        coder.draw(coder.decode(Container::parse(encoded.file)), image.size(), own);
    const Clock::time_point read = Clock::now();
    Metrics metrics = score_image(image, decoded, encoded.file.size());
    metrics.emplace_back("estimated_bpp", coder.expected_bits(encoded).sum().item<double>() /
                                              static_cast<double>(image.height * image.width));
    if (!request.is_timed) return metrics;
    metrics.emplace_back("encode_seconds", std::chrono::duration<double>(written - began).count());
    metrics.emplace_back("decode_seconds", std::chrono::duration<double>(read - written).count());
    return metrics;
  };
  Metrics metrics = mean_over_images(samples, score, "scoring", request.fleet, request.progress);
  metrics.emplace_back("images", samples.size());
  return metrics;
}

}  // namespace bitflock
