#pragma once

// The codecs of Balle et al. (2018) and Minnen et al. (2018), as CompressAI has them.

#include "bitflock/base/random.h"
#include "bitflock/codec/layout.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {

struct CodecWidths {
  std::int64_t inner;    // N
  std::int64_t latents;  // M
};

/// CompressAI's, for a quality from 1 to 8.
CodecWidths usual_widths(CodecKind kind, std::int64_t quality);

/// Untrained, and without tables.
Graph build_codec(CodecKind kind, CodecWidths widths, Key key);

/// The codec of a CompressAI state dict, with its tables, if the tensors look like one.
std::optional<Graph> import_codec(const NamedTensors& tensors);

/// The same weights in the graph that trains them. It adds noise where the other rounds, and its
/// second input holds each image's key for that.
Graph training_form(const Graph& codec);
/// The initializers that train.
Names codec_parameters(const Graph& codec);

}  // namespace bitflock
