#pragma once

// Builds a subgraph. A tensor keeps the order of axes in which it was made, until an operator needs
// another. So a convolutional network stays NHWC, and most of ONNX's Transposes cost nothing.

#include "bitflock/exec/layers.h"
#include "bitflock/targets/litert/schema.h"

namespace bitflock::litert {

/// What a tensor's elements are.
struct Coding {
  at::ScalarType type = at::kFloat;
  float scale = 0;  // of codes
  std::int64_t zero_point = 0;

  auto operator<=>(const Coding&) const = default;
  [[nodiscard]] bool is_codes() const { return scale > 0; }
  /// The values that it can hold.
  [[nodiscard]] Bounds reach() const;
  /// One that holds the same values, in float, in 16 bits or in its own type.
  [[nodiscard]] Coding widened(at::ScalarType wider) const;
};

/// An ONNX tensor as it is stored.
struct Placed {
  Id id = 0;
  Ints order;  // for each stored axis, which of ONNX's it is

  /// Where one of ONNX's axes is stored. It may count from the end.
  [[nodiscard]] std::int64_t place_of(std::int64_t axis) const;
};

/// Of an NCHW tensor.
inline Ints nhwc() { return {0, 2, 3, 1}; }
/// What is given for each of ONNX's axes, in a stored order.
Ints stored(const Ints& values, const Ints& order);

class Network {
 public:
  Subgraph subgraph;
  std::string stem;  // of the names of new tensors

  [[nodiscard]] Coding coding(Id id) const;
  [[nodiscard]] Ints shape(Id id) const { return subgraph.tensors[id].shape; }
  /// As ONNX has them.
  [[nodiscard]] Ints sizes(const Placed& value) const;
  /// Null for inputs and constants, and after the next addition.
  [[nodiscard]] const Operation* producer(Id id) const;

  Id tensor(const Ints& shape, const Coding& coding);
  Id constant(const at::Tensor& values, const Coding& coding);
  /// Sizes, axes and the like.
  Id numbers(const Ints& values);
  /// Appends an operation with one result.
  Id add(Builtin builtin, Ids inputs, const Ints& shape, const Coding& coding,
         Options options = {});
  /// Likewise, where the result has its first input's shape.
  Placed map(Builtin builtin, const Placed& value, const Coding& coding, Options options = {});
  /// With a number as the second operand.
  Placed combine(Builtin builtin, const Placed& value, double number, const Coding& coding);

  Placed in_order(const Placed& value, const Ints& order);
  Placed with_last(const Placed& value, std::int64_t axis);
  Placed reshaped(const Placed& value, const Ints& sizes);
  [[nodiscard]] static Placed transposed(Placed value, const Ints& permutation);
  /// Quantized, dequantized or cast.
  Placed as(const Placed& value, const Coding& coding);
  Placed clamped(Placed value, Bounds bounds);
  /// By [before, after] for each of ONNX's axes.
  Placed padded(const Placed& value, const Ints& before, const Ints& after, float fill = 0);
  /// So many elements along each of ONNX's axes.
  Placed sliced(const Placed& value, const Ints& starts, const Ints& sizes, const Ints& steps);

 private:
  Id viewed(Id id, const Ints& shape);

  std::map<Id, std::size_t> producers_;
  std::map<std::pair<Id, Ints>, Id> permuted_;
  std::map<std::pair<Id, Coding>, Id> converted_;
};

/// The finest codes of this type that hold all of the values; no codes for other types.
Coding coding_for(const at::Tensor& values, const Coding& like);

}  // namespace bitflock::litert
