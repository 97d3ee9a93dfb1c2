#pragma once

#include "bitflock/graph/graph.h"

namespace bitflock {

/// What an operator is like. Its row in exec/ops/ has them, and passes ask with `has_trait`.
enum Trait : std::uint32_t {
  // How values and channels pass through it.
  kUnary = 1U << 0U,        // element-wise, on its first input
  kBinary = 1U << 1U,       // element-wise, with broadcasting
  kRectifier = 1U << 2U,    // an activation that only clips
  kHomogeneous = 1U << 3U,  // element-wise, and a positive factor passes through it
  kMovesValues = 1U << 4U,  // each result is an element of its first input
  kReshapes = 1U << 5U,     // those elements, in their order
  kRelays = 1U << 6U,       // its first input again, in another shape, size or number format
  kPools = 1U << 7U,        // each channel apart, over a window
  kPoolsGlobally = 1U << 8U,
  kNormalizesChannels = 1U << 9U,  // with parameters for each channel of a map
  kNormalizesRows = 1U << 10U,     // along the last axes

  // Its parameters.
  kHasWeights = 1U << 11U,  // its second input trains
  kHasBias = 1U << 12U,     // and its third
  kMultiplies = 1U << 13U,  // a convolution or a matrix product, whatever its inputs are
  kConvolves = 1U << 14U,
  kFiltersOnSecondAxis = 1U << 15U,  // of its weights

  // Its results.
  kGivesProbabilities = 1U << 16U,
  kGivesIntegers = 1U << 17U,  // or truth values
  kTypeOfSecondInput = 1U << 18U,
  kReadsOnlyShape = 1U << 19U,
  kPicks = 1U << 20U,  // among the results of a network, so post-processing begins with it
  kRanks = 1U << 21U,  // it keeps the best candidates
  kFakeQuantizes = 1U << 22U,
  kConvertsCodes = 1U << 23U,  // QuantizeLinear and its inverse

  // How it runs. Sizes and the like stay on the host, where reading them does not wait for a GPU.
  kTakesNumbers = 1U << 24U,   // all inputs but the first stay there
  kTakesSwitch = 1U << 25U,    // its optional inputs do
  kOnHost = 1U << 26U,         // all do
  kTakesBfloat16 = 1U << 27U,  // as its first input; others compute in float32
  kJoinsBfloat16 = 1U << 28U,  // as any input
  kInOpset11 = 1U << 29U,      // `lower_opset` can spell it for older tools

  kGivesPlacesToo = 1U << 30U,  // its second output holds indices
};

/// Whether the node's operator has any of these. One that has no row has none.
bool has_trait(const Node& node, std::uint32_t traits);

inline bool multiplies(const Node& node) { return has_trait(node, kMultiplies); }

}  // namespace bitflock
