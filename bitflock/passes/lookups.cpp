#include "bitflock/passes/lookups.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <ranges>

#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

constexpr std::int64_t kUnpackingBytes = 200;  // about what its nodes take

at::ScalarType whole_type(std::int64_t codewords) {
  if (codewords <= 1 << 8) return at::kByte;
  return codewords <= 1 << 15 ? at::kShort : at::kInt;
}

std::int64_t whole_bytes(std::int64_t count, std::int64_t codewords) {
  return count * static_cast<std::int64_t>(c10::elementSize(whole_type(codewords)));
}

bool packs(std::int64_t count, std::int64_t codewords) {
  const std::int64_t bits = count * index_bits(codewords);
  return bits % 8 == 0 && bits / 8 + kUnpackingBytes < whole_bytes(count, codewords);
}

at::Tensor powers_of_two(std::int64_t count) { return at::pow(2, at::arange(count, at::kInt)); }

Ints first_two_swapped(std::int64_t rank) {
  Ints order = counting(rank);
  std::swap(order[0], order[1]);
  return order;
}

// Its nodes go in front of the graph's own. Their names are short, since a small file feels them.
class LookupWriter {
 public:
  explicit LookupWriter(Graph& graph)
      : graph_(graph), builder_(graph), own_nodes_(builder_.take_nodes()) {}

  void finish() { std::ranges::move(own_nodes_, std::back_inserter(graph_.nodes)); }

  Lookup add_for_training(const std::string& weights, const Codebook& codebook) {
    const std::string codewords = builder_.constant(weights + "_codewords", codebook.codewords);
    return {weights, codewords, spell(weights, codebook, codewords, constant(codebook.indices))};
  }

  void add_for_file(const std::string& weights, const Codebook& codebook) {
    const std::string codewords = fits_halves(codebook.codewords)
                                      ? cast(codebook.codewords.to(at::kHalf), at::kFloat)
                                      : constant(codebook.codewords);
    spell(weights, codebook, codewords,
          stored_indices(codebook.indices, codebook.codewords.size(0)));
  }

 private:
  std::string next_name() { return fmt::format("k{}", names_++); }
  std::string constant(at::Tensor value) {
    return builder_.constant(next_name(), std::move(value));
  }
  std::string node(std::string_view op, Names inputs, Attributes attributes = {}) {
    return builder_.node(op, next_name(), std::move(inputs), std::move(attributes));
  }
  std::string cast(at::Tensor value, at::ScalarType type) {
    return node("Cast", {constant(std::move(value))}, {{"to", std::int64_t{onnx_type_of(type)}}});
  }

  std::string shared(const at::Tensor& integers) {
    std::string& name =
        shared_[{integers.scalar_type(), integers.sizes().vec(), to_ints(integers)}];
    if (name.empty()) name = constant(integers);
    return name;
  }

  // Packed ones lie bit after bit, the lowest first.
  std::string stored_indices(const at::Tensor& indices, std::int64_t codewords) {
    if (!packs(indices.numel(), codewords))
      return cast(indices.to(whole_type(codewords)), at::kInt);
    const std::int64_t width = index_bits(codewords);
    const at::Tensor bits = indices.unsqueeze(1).div(powers_of_two(width), "floor").remainder(2);
    const at::Tensor bytes = (bits.view({-1, 8}) * powers_of_two(8)).sum(1, true).to(at::kByte);
    const std::string shifted = node("Div", {cast(bytes, at::kInt), shared(powers_of_two(8))});
    const std::string lowest = node("Mod", {shifted, shared(at::scalar_tensor(2, at::kInt))});
    const std::string rows = node("Reshape", {lowest, shared(int_tensor({-1, width}))});
    return node("MatMul", {rows, shared(powers_of_two(width).unsqueeze(1))});
  }

  // Returns the gain's name.
  std::string spell(const std::string& weights, const Codebook& codebook,
                    const std::string& codewords, const std::string& indices) {
    Ints sizes = graph_.initializers.at(weights).movedim(codebook.axis, 0).sizes().vec();
    std::string values = node("Gather", {codewords, indices});
    values = node("Reshape", {values, shared(int_tensor(sizes))});
    std::string gain;
    if (codebook.gain.defined()) {
      std::fill(sizes.begin() + 1, sizes.end(), 1);
      gain = constant(codebook.gain.view(sizes));
      values = node("Mul", {values, gain});
    }
    if (codebook.axis != 0)
      node("Transpose", {values}, {{"perm", first_two_swapped(std::ssize(sizes))}});
    graph_.nodes.back().outputs = {weights};
    graph_.initializers.erase(weights);
    graph_.codebooks.erase(weights);
    return gain;
  }

  Graph& graph_;
  Builder builder_;
  std::vector<Node> own_nodes_;
  std::map<std::tuple<at::ScalarType, Ints, Ints>, std::string> shared_;
  std::int64_t names_ = 0;
};

using Makers = std::map<std::string, const Node*>;

std::optional<Codebook> traced_codebook(std::string tensor, const Graph& graph,
                                        const Makers& makers) {
  const auto step_back = [&](std::string_view op) -> const Node* {
    const auto found = makers.find(tensor);
    if (found == makers.end() || found->second->op != op) return nullptr;
    tensor = found->second->inputs[0];
    return found->second;
  };
  Codebook codebook;
  if (step_back("Transpose") != nullptr) codebook.axis = 1;
  if (const Node* product = step_back("Mul")) codebook.gain = graph.constant(*product, 1).flatten();
  step_back("Reshape");
  const Node* gather = step_back("Gather");
  if (gather == nullptr || gather->integer("axis", 0) != 0) return std::nullopt;
  codebook.codewords = graph.constant(*gather, 0);
  if (codebook.codewords.dim() == 1) codebook.codewords = codebook.codewords.unsqueeze(1);
  if (codebook.codewords.dim() != 2 || codebook.codewords.scalar_type() != at::kFloat)
    return std::nullopt;
  codebook.indices =
      graph.constant(*gather, 1).flatten().to(at::kLong).remainder(codebook.codewords.size(0));
  return codebook;
}

}  // namespace

std::vector<Lookup> insert_lookups(Graph& graph, const Names& weights) {
  std::vector<Lookup> lookups;
  LookupWriter writer(graph);
  for (const std::string& name : weights) {
    if (const std::optional<Codebook> codebook = codebook_of(graph, name))
      lookups.push_back(writer.add_for_training(name, *codebook));
  }
  writer.finish();
  return lookups;
}

Graph store_lookups(Graph graph) {
  LookupWriter writer(graph);
  for (const auto codebooks = graph.codebooks; const auto& [name, unchecked] : codebooks) {
    if (const std::optional<Codebook> codebook = codebook_of(graph, name))
      writer.add_for_file(name, *codebook);
  }
  writer.finish();
  graph.codebooks.clear();
  return graph;
}

std::int64_t stored_index_bytes(std::int64_t count, std::int64_t codewords) {
  return packs(count, codewords) ? count * index_bits(codewords) / 8 + kUnpackingBytes
                                 : whole_bytes(count, codewords);
}

std::int64_t stored_bytes(const Codebook& codebook) {
  return stored_index_bytes(codebook.indices.numel(), codebook.codewords.size(0)) +
         (fits_halves(codebook.codewords) ? 2 : 4) * codebook.codewords.numel() +
         (codebook.gain.defined() ? 4 * codebook.gain.numel() : 0);
}

void note_codebooks(Graph& graph, std::span<const Node> folded) {
  Makers makers;
  for (const Node& node : folded) makers[node.outputs[0]] = &node;
  for (const Node& node : graph.nodes) {
    const std::size_t input = multiplies(node) ? 1 : 0;
    if ((input == 0 && node.op != "QuantizeLinear") || !node.has_input(input)) continue;
    const std::string& name = node.inputs[input];
    const std::optional<Codebook> traced = traced_codebook(name, graph, makers);
    if (!traced || graph.initializers.at(name).dim() < 2) continue;
    graph.codebooks[name] = *traced;
    if (!codebook_of(graph, name)) graph.codebooks.erase(name);
  }
}

}  // namespace bitflock
