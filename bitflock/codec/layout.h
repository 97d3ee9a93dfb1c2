#pragma once

// What a codec's graph consists of. Its weights have CompressAI's names.

#include <array>

#include "bitflock/graph/graph.h"

namespace bitflock {

/// Each has all that those before it have.
enum class CodecKind : std::uint8_t { factorized, hyperprior, mean, context };
inline constexpr std::array<std::string_view, 4> kCodecNames = {
    "bmshj2018-factorized", "bmshj2018-hyperprior", "mbt2018-mean", "mbt2018"};

/// In the metadata: one of those names, the tensors where coding cuts the graph, and its tables.
inline constexpr const char* kCodecKey = "bitflock.codec";
inline constexpr const char* kCutsKey = "bitflock.codec.cuts";
inline constexpr const char* kTablesKey = "bitflock.codec.tables";

inline constexpr std::int64_t kMostCodecChannels = 1024;
inline constexpr std::int64_t kLatentStride = 16;  // pixels
inline constexpr std::int64_t kHyperStride = 4;    // latents
inline constexpr float kLeastScale = 0.11F;
inline constexpr int kBottleneckLayers = 5;

/// erfc(x) = t exp(-x^2 + this polynomial in t) to seven digits, for x >= 0 and t = 1 / (1 + x/2).
/// ONNX has only Erf, which loses the tails. The fit is that of Numerical Recipes.
inline constexpr std::array kErfcPolynomial = {-1.26551223, 1.00002368, 0.37409196,  0.09678418,
                                               -0.18628806, 0.27886807, -1.13520398, 1.48851587,
                                               -0.82215223, 0.17087277};

struct CodecCuts {
  std::string image = "image";
  std::string latents = "y";
  std::string hyperlatents = "z";
  std::string rounded = "y_hat";
  std::string reconstruction = "reconstruction";

  static CodecCuts of(const Graph& graph);
  [[nodiscard]] std::string text() const;
};

inline bool is_codec(const Graph& graph) { return graph.metadata.contains(kCodecKey); }
CodecKind codec_kind(const Graph& graph);
/// What an image's sides are padded to a multiple of.
std::int64_t side_multiple(CodecKind kind);

/// The float initializer of this name and rank. An InputError if the model lacks it.
const at::Tensor& codec_weights(const Graph& graph, const std::string& name, std::int64_t rank);

}  // namespace bitflock
