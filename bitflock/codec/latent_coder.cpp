#include "bitflock/codec/latent_coder.h"

#include <algorithm>

namespace bitflock {
namespace {

constexpr std::int64_t kContextSide = 5;

std::int32_t value_of(std::int32_t symbol, std::int32_t centre) {
  return std::clamp(symbol * (1 << kFractionBits) + centre, -kLargestFixed, kLargestFixed);
}

// A pixel's context reaches two columns further in the row above. So the pixels on a slant of
// three columns a row need only earlier slants, and go through the layers together.
std::vector<Pixel> slant(std::int64_t index, std::int64_t height, std::int64_t width) {
  std::vector<Pixel> pixels;
  for (std::int64_t row = std::max<std::int64_t>(0, (index - width + 3) / 3);
       row < height && 3 * row <= index; ++row)
    pixels.push_back({row, index - 3 * row});
  return pixels;
}

}  // namespace

LatentCoder::LatentCoder(const Graph& graph)
    : kind_(codec_kind(graph)), tables_(Tables::stored_in(graph)) {
  if (kind_ == CodecKind::factorized) return;
  const Rectifier inner = kind_ == CodecKind::hyperprior ? Rectifier::relu : Rectifier::leaky;
  hyper_decoder_ = {{graph, "h_s.0", true, inner},
                    {graph, "h_s.2", true, inner},
                    {graph, "h_s.4", false, Rectifier::none}};
  if (kind_ != CodecKind::context) return;
  const at::Tensor& weights = codec_weights(graph, "context_prediction.weight", 4);
  if (weights.size(2) != kContextSide || weights.size(3) != kContextSide)
    throw InputError("the codec's weights 'context_prediction.weight' have the wrong shape");
  std::vector<Pixel> earlier;
  for (std::int64_t tap = 0; tap < kContextSide * kContextSide / 2; ++tap)
    earlier.push_back(
        {tap / kContextSide - kContextSide / 2, tap % kContextSide - kContextSide / 2});
  context_.emplace_back(weights.flatten(2).transpose(1, 2).slice(1, 0, std::ssize(earlier)),
                        codec_weights(graph, "context_prediction.bias", 1), earlier,
                        Rectifier::none);
  merging_ = {{graph, "entropy_parameters.0", false, inner},
              {graph, "entropy_parameters.2", false, inner},
              {graph, "entropy_parameters.4", false, Rectifier::none}};
}

FixedMap LatentCoder::code_by_channel(std::int64_t height, std::int64_t width,
                                      const Exchange& exchange) const {
  // It grows as symbols arrive, so that a false size in a file's header takes no memory.
  FixedMap map{height, width, std::ssize(tables_.medians), {}};
  for (std::int64_t i = 0; i < height * width * map.channels; ++i) {
    const std::int32_t median = tables_.medians[i % map.channels];
    map.values.push_back(value_of(
        exchange(kind_ != CodecKind::factorized, i, median, tables_.channels[i % map.channels]),
        median));
  }
  return map;
}

// The parameters are each channel's scale, and then any means.
void LatentCoder::code_pixel(Pixel pixel, std::span<const std::int32_t> parameters,
                             FixedMap& latents, const Exchange& exchange) const {
  if (std::ssize(parameters) != latents.channels * (kind_ == CodecKind::hyperprior ? 1 : 2))
    throw InputError("the codec's hyperprior has layers that do not fit each other");
  const std::int64_t first = (pixel.row * latents.width + pixel.column) * latents.channels;
  for (std::int64_t c = 0; c < latents.channels; ++c) {
    const std::int32_t mean = kind_ == CodecKind::hyperprior ? 0 : parameters[latents.channels + c];
    latents.values[first + c] =
        value_of(exchange(false, first + c, mean, tables_.for_scale(parameters[c])), mean);
  }
}

FixedMap LatentCoder::with_context(const FixedMap& prior, const FixedMap& latents,
                                   std::span<const Pixel> pixels) const {
  const FixedMap context = context_.front().apply(latents, pixels);
  FixedMap joined{1, context.width, prior.channels + context.channels};
  for (std::int64_t i = 0; i < joined.width; ++i) {
    const auto rest =
        std::ranges::copy(prior.at(pixels[i].row, pixels[i].column), joined.at(0, i).begin()).out;
    std::ranges::copy(context.at(0, i), rest);
  }
  for (const IntegerLayer& layer : merging_) joined = layer.apply(joined);
  return joined;
}

FixedMap LatentCoder::code(std::int64_t height, std::int64_t width,
                           const Exchange& exchange) const {
  if (kind_ == CodecKind::factorized) return code_by_channel(height, width, exchange);
  FixedMap prior = code_by_channel(height / kHyperStride, width / kHyperStride, exchange);
  for (const IntegerLayer& layer : hyper_decoder_) prior = layer.apply(prior);
  FixedMap latents{height, width, prior.channels / (kind_ == CodecKind::hyperprior ? 1 : 2)};
  if (kind_ != CodecKind::context) {
    for (std::int64_t i = 0; i < height * width; ++i)
      code_pixel({i / width, i % width}, prior.at(i / width, i % width), latents, exchange);
    return latents;
  }
  for (std::int64_t index = 0; index < width + 3 * (height - 1); ++index) {
    const std::vector<Pixel> pixels = slant(index, height, width);
    const FixedMap parameters = with_context(prior, latents, pixels);
    for (std::int64_t i = 0; i < parameters.width; ++i)
      code_pixel(pixels[i], parameters.at(0, i), latents, exchange);
  }
  return latents;
}

LatentCoder::Coded LatentCoder::encode(const FixedMap& latents,
                                       const FixedMap& hyperlatents) const {
  RansEncoder encoder;
  FixedMap rounded = code(
      latents.height, latents.width,
      [&](bool is_hyperlatent, std::int64_t index, std::int32_t centre, const Table& table) {
        const std::vector<std::int32_t>& values = (is_hyperlatent ? hyperlatents : latents).values;
        if (index >= std::ssize(values))
          throw InputError("the codec's tables do not fit its layers");
        const std::int32_t symbol =
            (values[index] - centre + (1 << (kFractionBits - 1))) >> kFractionBits;
        encoder.put(symbol, table);
        return symbol;
      });
  return {encoder.finish(), std::move(rounded)};
}

FixedMap LatentCoder::decode(std::string_view bytes, std::int64_t height,
                             std::int64_t width) const {
  RansDecoder decoder(bytes);
  FixedMap latents = code(height, width, [&](bool, std::int64_t, std::int32_t, const Table& table) {
    return decoder.get(table);
  });
  decoder.finish();
  return latents;
}

}  // namespace bitflock
