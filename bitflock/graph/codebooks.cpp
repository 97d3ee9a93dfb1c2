#include "bitflock/graph/codebooks.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <bit>

#include "bitflock/graph/onnx_file.h"
#include "bitflock/graph/opsets.h"

namespace bitflock {
namespace {

constexpr std::string_view kPacked = "bitflock.codebook/";

at::Tensor spelled_filters(const Codebook& codebook, std::int64_t filters) {
  const at::Tensor rows = codebook.codewords.index_select(0, codebook.indices).view({filters, -1});
  return codebook.gain.defined() ? rows * codebook.gain.unsqueeze(1) : rows;
}

bool has_shape_of(const Codebook& codebook, const at::Tensor& weights) {
  return weights.scalar_type() == at::kFloat && codebook.axis < weights.dim() &&
         weights.numel() > 0 &&
         codebook.indices.numel() * codebook.codewords.size(1) == weights.numel() &&
         (!codebook.gain.defined() || codebook.gain.numel() == weights.size(codebook.axis));
}

}  // namespace

at::Tensor filters_of(const at::Tensor& weights, std::int64_t axis) {
  return weights.movedim(axis, 0).flatten(1).contiguous();
}

std::optional<Codebook> codebook_of(const Graph& graph, const std::string& weights) {
  if (!graph.codebooks.contains(weights) || !graph.initializers.contains(weights))
    return std::nullopt;
  Codebook codebook = graph.codebooks.at(weights);
  if (!has_shape_of(codebook, graph.initializers.at(weights))) return std::nullopt;
  const at::Tensor filters = filters_of(graph.initializers.at(weights), codebook.axis);
  if (spelled_filters(codebook, filters.size(0)).equal(filters)) return codebook;

  constexpr double kRoundingNoise = 1e-10;  // of a filter's power
  codebook.gain = at::Tensor();
  const at::Tensor wanted = filters.to(at::kDouble);
  const at::Tensor plain = spelled_filters(codebook, filters.size(0)).to(at::kDouble);
  const at::Tensor power = plain.square().sum(1);
  const at::Tensor gain = at::where(power > 0, (plain * wanted).sum(1) / power, 1.0);
  const at::Tensor rest = (wanted - plain * gain.unsqueeze(1)).square().sum(1);
  if (!(rest <= wanted.square().sum(1) * kRoundingNoise).all().item<bool>()) return std::nullopt;
  codebook.gain = gain.to(at::kFloat);
  return codebook;
}

void set_codebook(Graph& graph, const std::string& weights, Codebook codebook) {
  at::Tensor& values = graph.initializers.at(weights);
  values = spelled_filters(codebook, values.size(codebook.axis))
               .view(values.movedim(codebook.axis, 0).sizes())
               .movedim(0, codebook.axis)
               .contiguous();
  graph.codebooks[weights] = std::move(codebook);
}

bool fits_halves(const at::Tensor& values) {
  return values.to(at::kHalf).to(at::kFloat).equal(values);
}

at::Tensor rounded_to_halves(const at::Tensor& values) {
  const auto largest = values.abs().max().item<float>();
  return largest < 0x1p-14F || largest > 65504 ? values : values.to(at::kHalf).to(at::kFloat);
}

std::int64_t index_bits(std::int64_t codewords) {
  return std::max<std::int64_t>(
      1, static_cast<std::int64_t>(std::bit_width(static_cast<std::uint64_t>(codewords - 1))));
}

std::string pack_graph(Graph graph) {
  note_file_opset(graph);
  for (const auto& [name, codebook] : graph.codebooks) {
    NamedTensors parts = {{"codewords", codebook.codewords},
                          {"indices", codebook.indices.to(at::kInt)},
                          {"axis", at::scalar_tensor(codebook.axis, at::kLong)}};
    if (codebook.gain.defined()) parts["gain"] = codebook.gain;
    for (const auto& [part, value] : parts)
      graph.initializers[fmt::format("{}{}/{}", kPacked, part, name)] = value;
  }
  return serialize_working_graph(graph);
}

Graph unpack_graph(const std::string& bytes, const std::string& source) {
  Graph graph = parse_onnx(bytes, source);
  note_file_opset(graph, graph.opset);  // a checkpoint without the note may use all of its opset
  for (const auto& [key, value] : graph.initializers) {
    if (!key.starts_with(kPacked)) continue;
    const std::size_t slash = key.find('/', kPacked.size());
    const std::string part = key.substr(kPacked.size(), slash - kPacked.size());
    if ((part == "indices" && value.scalar_type() != at::kInt) ||
        (part == "axis" && (value.scalar_type() != at::kLong || value.numel() != 1)))
      throw InputError("cannot read model '{}': its tensor '{}' is damaged", source, key);
    Codebook& codebook = graph.codebooks[key.substr(slash + 1)];
    if (part == "codewords") codebook.codewords = value;
    if (part == "indices") codebook.indices = value.to(at::kLong);
    if (part == "gain") codebook.gain = value;
    if (part == "axis") codebook.axis = value.item<std::int64_t>();
  }
  std::erase_if(graph.initializers,
                [](const auto& entry) { return entry.first.starts_with(kPacked); });
  return graph;
}

}  // namespace bitflock
