#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "bitflock/base/error.h"

namespace bitflock {

using Ints = std::vector<std::int64_t>;
using Names = std::vector<std::string>;
struct Graph;
/// A branch of an If, or the body of a Loop.
using Body = std::shared_ptr<const Graph>;
using Attribute = std::variant<std::int64_t, float, std::string, Ints, std::vector<float>, Names,
                               at::Tensor, Body>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

/// Working graphs spell their operators as this opset does. Later ones only add types and options.
inline constexpr std::int64_t kWorkingOpset = 18;
/// The oldest file format that knows that opset, so that as many runtimes as possible load it.
inline constexpr std::int64_t kWorkingIrVersion = 8;
/// The first opset with codes of 4 and 16 bits, and its file format.
inline constexpr std::int64_t kMoreCodesOpset = 21;
inline constexpr std::int64_t kMoreCodesIrVersion = 10;

// Our own operators. They exist only in working graphs; `freeze` replaces them.

/// (x, scale) -> x rounded to codes `low`..`high` around `zero_point`, as real values. A scale with
/// several elements runs along `axis`.
inline constexpr std::string_view kQuantizer = "bitflock.Quantizer";
/// Flags of a Quantizer of weights, for how its layer is written: as one that computes in float, or
/// as a matrix product.
inline constexpr const char* kAsFloat = "as_float";
inline constexpr const char* kAsProduct = "as_product";
/// Likewise of a Softmax that is written as the sums that it stands for.
inline constexpr const char* kAsSums = "as_sums";
/// (bias, input scale, weight scale) -> the bias rounded to the step of its layer's integer sums.
/// A file stores those steps, or with `as_float` their real values.
inline constexpr std::string_view kBiasQuantizer = "bitflock.BiasQuantizer";
/// BatchNormalization by the slice's statistics, with their mean and variance as further outputs.
/// While a sixth input is not zero, it takes the running statistics instead.
inline constexpr std::string_view kLiveBatchNorm = "bitflock.LiveBatchNorm";

struct Node {
  std::string op;  // with its domain in front, unless that is ONNX's own
  std::string name;
  Names inputs;  // an empty name is an optional input that was left out
  Names outputs;
  Attributes attributes;
  /// The last inputs are what its bodies read from outside. They know them by these names.
  Names captures;

  [[nodiscard]] std::vector<Body> bodies() const;
  [[nodiscard]] bool is_any_of(std::initializer_list<std::string_view> ops) const;
  [[nodiscard]] bool has_input(std::size_t index) const {
    return index < inputs.size() && !inputs[index].empty();
  }
  /// The node's name, or its output's if it has none.
  [[nodiscard]] const std::string& label() const { return name.empty() ? outputs.front() : name; }

  template <class T>
  [[nodiscard]] T attribute(std::string_view key, std::optional<T> fallback = std::nullopt) const {
    const auto found = attributes.find(key);
    if (found == attributes.end() && fallback) return *fallback;
    if (found != attributes.end() && std::holds_alternative<T>(found->second)) {
      return std::get<T>(found->second);
    }
    throw InputError("node '{}' ({}) lacks a valid attribute '{}'", label(), op, key);
  }
  [[nodiscard]] std::int64_t integer(std::string_view key, std::int64_t fallback) const {
    return attribute<std::int64_t>(key, fallback);
  }
};

struct Dimension {
  std::int64_t size = -1;  // negative if dynamic
  std::string name;
};

/// An input or output of a graph.
struct Port {
  std::string name;
  at::ScalarType type = at::kFloat;
  std::optional<std::vector<Dimension>> shape;
  std::string other_type;  // in a body: the stored type of what is no tensor

  /// Such as "[N,3,32,32]".
  [[nodiscard]] std::string shape_text() const;
};

/// Weights whose filters are cut into blocks, each of which is one of a few codewords.
struct Codebook {
  at::Tensor codewords;   // [count, a block's length]
  at::Tensor indices;     // int64, one for each block
  at::Tensor gain;        // a factor for each filter, or undefined
  std::int64_t axis = 0;  // of the weights, along which the filters lie
};

/// A model. Copies share their tensors, so a pass replaces a tensor and never writes into one.
struct Graph {
  std::string name;
  std::int64_t opset = kWorkingOpset;
  std::int64_t ir_version = kWorkingIrVersion;
  std::map<std::string, std::int64_t> domains;  // the versions of other opsets
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Node> nodes;  // each after those that it reads from
  std::map<std::string, at::Tensor> initializers;
  /// By the initializers that they spell. Passes may ignore them: see graph/codebooks.h.
  std::map<std::string, Codebook> codebooks;
  std::map<std::string, std::string> metadata;

  [[nodiscard]] Names output_names() const;
  /// The initializer that is this input of the node, or an undefined tensor.
  [[nodiscard]] at::Tensor constant(const Node& node, std::size_t input) const;
  [[nodiscard]] bool uses(std::string_view op) const;
};

/// Who makes and who reads each tensor. It points into the graph's nodes.
class Links {
 public:
  explicit Links(const Graph& graph);
  /// Null for inputs and initializers.
  [[nodiscard]] const Node* producer(const std::string& tensor) const;
  [[nodiscard]] const std::vector<const Node*>& readers(const std::string& tensor) const;
  /// The only node that reads the tensor; null if there are more, or if it is a graph's output.
  [[nodiscard]] const Node* sole_reader(const std::string& tensor) const;

 private:
  struct Entry {
    const Node* producer = nullptr;
    std::vector<const Node*> readers;
    bool is_output = false;
  };
  [[nodiscard]] const Entry& entry(const std::string& tensor) const;

  std::map<std::string, Entry> entries_;
};

/// Replaces each of the node's bodies by `rewrite(body)`.
template <class Rewrite>
void rewrite_bodies(Node& node, Rewrite rewrite) {
  for (auto& [key, value] : node.attributes) {
    if (Body* body = std::get_if<Body>(&value)) *body = std::make_shared<Graph>(rewrite(**body));
  }
}

/// Wherever a node makes or reads it. The graph's inputs and outputs keep their names.
void rename_tensor(Graph& graph, const std::string& from, const std::string& to);

/// Drops the nodes and initializers that no output needs.
void prune(Graph& graph);

/// What leads from any tensors to any others. Its inputs declare no type.
Graph part_between(Graph graph, const Names& inputs, const Names& outputs);

}  // namespace bitflock
