#pragma once

// The part of LiteRT's file format that we write.

#include "bitflock/graph/graph.h"

namespace bitflock::litert {

/// A built-in operator.
struct Builtin {
  std::int32_t code;
  std::uint8_t options = 0;  // the kind of its table of options, if it has one
  std::int32_t version = 1;  // that a runtime must have

  auto operator<=>(const Builtin&) const = default;
};

inline constexpr Builtin kAbs{101};
inline constexpr Builtin kAdd{0, 11, 2};
inline constexpr Builtin kArgMax{56, 40, 2};
inline constexpr Builtin kAveragePool{1, 5, 2};
inline constexpr Builtin kBatchMatMul{126, 101, 2};
inline constexpr Builtin kBroadcastTo{130, 0, 2};
inline constexpr Builtin kCast{53};
inline constexpr Builtin kConcatenation{2, 10, 2};
inline constexpr Builtin kConv{3, 1, 3};
inline constexpr Builtin kGroupedConv{3, 1, 6};
inline constexpr Builtin kCos{108};
inline constexpr Builtin kDepthwiseConv{4, 2, 3};
inline constexpr Builtin kDequantize{6, 0, 2};
inline constexpr Builtin kDiv{42, 29, 2};
inline constexpr Builtin kElu{111};
inline constexpr Builtin kExp{47};
inline constexpr Builtin kFloor{8};
inline constexpr Builtin kFloorMod{95};
inline constexpr Builtin kFullyConnected{9, 8, 5};
inline constexpr Builtin kGather{36, 23, 2};
inline constexpr Builtin kGelu{150, 116, 2};
inline constexpr Builtin kHardSwish{117};
inline constexpr Builtin kL2Normalization{11, 12, 2};
inline constexpr Builtin kLeakyRelu{98, 75, 2};
inline constexpr Builtin kLog{73};
inline constexpr Builtin kLogistic{14, 0, 2};
inline constexpr Builtin kLogSoftmax{50};
inline constexpr Builtin kMaximum{55, 0, 2};
inline constexpr Builtin kMaxPool{17, 5, 2};
inline constexpr Builtin kMean{40, 27, 2};
inline constexpr Builtin kMinimum{57, 0, 2};
inline constexpr Builtin kMirrorPad{100, 77, 2};
inline constexpr Builtin kMul{18, 21, 2};
inline constexpr Builtin kNeg{59};
inline constexpr Builtin kPad{34, 0, 2};
inline constexpr Builtin kPadWith{60, 0, 2};
inline constexpr Builtin kPow{78};
inline constexpr Builtin kPRelu{54};
inline constexpr Builtin kQuantize{114};
inline constexpr Builtin kReduceMax{82, 27, 2};
inline constexpr Builtin kReduceMin{89, 27, 2};
inline constexpr Builtin kRelu{19, 0, 2};
inline constexpr Builtin kReshape{22};
inline constexpr Builtin kResizeBilinear{23, 15, 3};
inline constexpr Builtin kResizeNearest{97, 74, 3};
inline constexpr Builtin kSin{66};
inline constexpr Builtin kSlice{65, 0, 2};
inline constexpr Builtin kSoftmax{25, 9, 2};
inline constexpr Builtin kSqrt{75};
inline constexpr Builtin kStridedSlice{45, 32, 2};
inline constexpr Builtin kSub{41, 28, 2};
inline constexpr Builtin kSum{74, 27, 2};
inline constexpr Builtin kTanh{28, 0, 2};
inline constexpr Builtin kTile{69};
inline constexpr Builtin kTopK{48};
inline constexpr Builtin kTranspose{39, 0, 2};
inline constexpr Builtin kTransposeConv{67, 49, 3};

/// A truth value, or one of an enumeration.
using Flag = std::int8_t;
inline constexpr Flag kSame = 0;
inline constexpr Flag kValid = 1;
inline constexpr Flag kNoActivation = 0;
inline constexpr Flag kFusedRelu = 1;
inline constexpr Flag kFusedRelu6 = 3;

/// The first fields of a table of options, in their order. Whole numbers are stored in 32 bits.
using Options = std::vector<std::variant<Flag, std::int64_t, float>>;

/// A tensor's place in its subgraph.
using Id = std::int32_t;
using Ids = std::vector<Id>;

struct Tensor {
  std::string name;
  Ints shape;
  at::ScalarType type = at::kFloat;
  std::vector<float> scales;  // none unless it holds codes
  std::int64_t zero_point = 0;
  std::int32_t axis = 0;  // along which several scales run
  at::Tensor data;        // of a constant
};

struct Operation {
  Builtin builtin;
  Ids inputs;
  Ids outputs;
  Options options;
};

struct Subgraph {
  std::vector<Tensor> tensors;
  std::vector<Operation> operations;
  Ids inputs;
  Ids outputs;
};

/// The number that the format has for a type.
Flag type_number(at::ScalarType type);

/// A .tflite file, without what neither an output nor one of the `kept` tensors needs.
std::string serialize(const Subgraph& subgraph, const Ids& kept);

}  // namespace bitflock::litert
