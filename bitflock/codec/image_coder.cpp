#include "bitflock/codec/image_coder.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include "bitflock/base/digest.h"
#include "bitflock/passes/passes.h"

namespace bitflock {
namespace {

// In latents. Four layers of 5x5 reach less than two of them.
constexpr std::int64_t kTileSide = 48;
constexpr std::int64_t kMargin = 2;

struct Tile {
  Box core;
  Box padded;
};

std::vector<Tile> tiles_of(Size latents) {
  std::vector<Tile> tiles;
  for (std::int64_t top = 0; top < latents.height; top += kTileSide) {
    for (std::int64_t left = 0; left < latents.width; left += kTileSide) {
      const auto reaching = [&](std::int64_t margin) {
        Box box{std::max<std::int64_t>(0, top - margin), std::max<std::int64_t>(0, left - margin)};
        box.height = std::min(latents.height, top + kTileSide + margin) - box.top;
        box.width = std::min(latents.width, left + kTileSide + margin) - box.left;
        return box;
      };
      tiles.push_back({reaching(0), reaching(kMargin)});
    }
  }
  return tiles;
}

at::Tensor part_of(const at::Tensor& maps, Box box, std::int64_t stride = 1) {
  return maps.slice(2, box.top * stride, (box.top + box.height) * stride)
      .slice(3, box.left * stride, (box.left + box.width) * stride);
}

Box core_within(const Tile& tile) {
  return {tile.core.top - tile.padded.top, tile.core.left - tile.padded.left, tile.core.height,
          tile.core.width};
}

// A view as [1, 3, height, width].
at::Tensor pixels_of(const Image& image) {
  return at::from_blob(const_cast<std::uint8_t*>(image.pixels.data()),
                       {1, image.height, image.width, image.channels}, at::kByte)
      .permute({0, 3, 1, 2})
      .expand({1, 3, image.height, image.width});
}

// Beyond the image its edges go on, which costs fewer bits than black.
at::Tensor input_for(const Image& image, Box latents) {
  const auto along = [](std::int64_t first, std::int64_t count, std::int64_t side) {
    return at::arange(first * kLatentStride, (first + count) * kLatentStride).clamp_max(side - 1);
  };
  const at::Tensor pixels = pixels_of(image)
                                .permute({0, 2, 3, 1})
                                .index_select(1, along(latents.top, latents.height, image.height))
                                .index_select(2, along(latents.left, latents.width, image.width));
  return pixels.permute({0, 3, 1, 2}).to(at::kFloat) / 255;
}

FixedMap in_fixed_point(const at::Tensor& real) {
  const at::Tensor whole = (real[0].permute({1, 2, 0}) * (1 << kFractionBits))
                               .nan_to_num()
                               .round()
                               .clamp(-kLargestFixed, kLargestFixed)
                               .to(at::kInt)
                               .contiguous();
  const std::span<const std::int32_t> values = elements<std::int32_t>(whole);
  return {whole.size(0), whole.size(1), whole.size(2), {values.begin(), values.end()}};
}

at::Tensor in_floats(const FixedMap& map) {
  return at::tensor(map.values)
             .view({1, map.height, map.width, map.channels})
             .permute({0, 3, 1, 2})
             .to(at::kFloat) /
         (1 << kFractionBits);
}

// Of all that a decoder computes by.
std::string decoder_digest(const Graph& graph) {
  std::string digests =
      digest(graph.metadata.contains(kTablesKey) ? graph.metadata.at(kTablesKey) : "");
  for (const auto& [name, value] : graph.initializers) {
    const auto is_in = [&name = name](const char* part) { return name.starts_with(part); };
    if (std::ranges::none_of(
            std::array{"g_s.", "h_s.", "context_prediction.", "entropy_parameters."}, is_in))
      continue;
    const at::Tensor dense = value.contiguous();
    digests += digest({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
  }
  return digest(digests);
}

Names likelihoods_of(const Graph& graph, const CodecCuts& cuts) {
  Names names = graph.output_names();
  std::erase(names, cuts.reconstruction);
  return names;
}

}  // namespace

at::Tensor tensor_of(const Image& image) { return pixels_of(image).to(at::kFloat) / 255; }

ImageCoder::Part::Part(const Model& model, const Names& inputs, const Names& outputs,
                       ThreadPool& threads)
    : inputs_(inputs),
      executor_(fold_constants(part_between(model.graph, inputs, outputs)), model.runtime),
      parameters_(executor_.prepare(threads)) {}

Tensors ImageCoder::Part::operator()(const Tensors& inputs) const {
  Feeds feeds;
  for (std::size_t i = 0; i < inputs.size(); ++i) feeds[inputs_[i]] = inputs[i];
  Tensors results = executor_.run(parameters_, feeds);
  for (at::Tensor& result : results) result = result.cpu();
  return results;
}

ImageCoder::ImageCoder(const Model& model, ThreadPool& threads)
    : kind_(codec_kind(model.graph)),
      cuts_(CodecCuts::of(model.graph)),
      digest_(decoder_digest(model.graph)),
      latents_(model.graph),
      analysis_(model, {cuts_.image}, {cuts_.latents}, threads),
      hyper_analysis_(model, {cuts_.latents},
                      {kind_ == CodecKind::factorized ? cuts_.latents : cuts_.hyperlatents},
                      threads),
      synthesis_(model, {cuts_.rounded}, {cuts_.reconstruction}, threads),
      likelihoods_(model, {cuts_.latents, cuts_.rounded}, likelihoods_of(model.graph, cuts_),
                   threads) {}

Size ImageCoder::latent_size(Size image) const {
  const std::int64_t multiple = side_multiple(kind_);
  const auto latents = [&](std::int64_t side) {
    return (side + multiple - 1) / multiple * multiple / kLatentStride;
  };
  return {latents(image.height), latents(image.width)};
}

ImageCoder::Encoded ImageCoder::encode(const Image& image, ThreadPool& threads) const {
  require_codable(image.size());
  const Size size = latent_size(image.size());
  const std::vector<Tile> tiles = tiles_of(size);
  Tensors cores(tiles.size());
  threads.for_each(std::ssize(tiles), [&](std::int64_t i) {
    cores[i] = part_of(analysis_({input_for(image, tiles[i].padded)})[0], core_within(tiles[i]));
  });
  const at::Tensor latents =
      empty_channels_last({1, cores[0].size(1), size.height, size.width}, at::kFloat);
  for (std::size_t i = 0; i < tiles.size(); ++i) part_of(latents, tiles[i].core).copy_(cores[i]);
  const LatentCoder::Coded coded =
      latents_.encode(in_fixed_point(latents), in_fixed_point(hyper_analysis_({latents})[0]));
  return {Container{image.size(), digest_, coded.bytes}.bytes(), latents, in_floats(coded.rounded)};
}

at::Tensor ImageCoder::decode(const Container& container) const {
  if (container.model != digest_)
    throw InputError("it was encoded by another model, whose digest is {}; this one's is {}",
                     container.model, digest_);
  const Size size = latent_size(container.size);
  return in_floats(latents_.decode(container.payload, size.height, size.width));
}

Image ImageCoder::draw(const at::Tensor& rounded, Size size, ThreadPool& threads) const {
  Image image = Image::blank(size.height, size.width, 3);
  const std::vector<Tile> tiles = tiles_of({rounded.size(2), rounded.size(3)});
  threads.for_each(std::ssize(tiles), [&](std::int64_t i) {
    const at::Tensor room = part_of(pixels_of(image), tiles[i].core, kLatentStride);
    const at::Tensor drawn = part_of(synthesis_({part_of(rounded, tiles[i].padded)})[0],
                                     core_within(tiles[i]), kLatentStride);
    room.copy_((part_of(drawn, {0, 0, room.size(2), room.size(3)}).nan_to_num().clamp(0, 1) * 255)
                   .round());
  });
  return image;
}

at::Tensor ImageCoder::expected_bits(const Encoded& encoded) const {
  at::Tensor total;
  for (const at::Tensor& likelihoods : likelihoods_({encoded.latents, encoded.rounded})) {
    const std::int64_t stride = encoded.latents.size(2) / likelihoods.size(2);
    const at::Tensor bits = -likelihoods[0].log2().sum(0, false, at::kDouble) / (stride * stride);
    const at::Tensor spread = bits.repeat_interleave(stride, 0).repeat_interleave(stride, 1);
    total = total.defined() ? total + spread : spread;
  }
  return total;
}

}  // namespace bitflock
