#include <ATen/ops/empty.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <set>

#include "bitflock/graph/nibbles.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

using onnx::AttributeProto;
using onnx::TensorProto;
using TypePair = std::pair<int, at::ScalarType>;

constexpr std::array<TypePair, 13> kTypes = {{
    {TensorProto::FLOAT, at::kFloat},
    {TensorProto::UINT8, at::kByte},
    {TensorProto::INT8, at::kChar},
    {TensorProto::INT16, at::kShort},
    {TensorProto::INT32, at::kInt},
    {TensorProto::INT64, at::kLong},
    {TensorProto::BOOL, at::kBool},
    {TensorProto::FLOAT16, at::kHalf},
    {TensorProto::DOUBLE, at::kDouble},
    {TensorProto::BFLOAT16, at::kBFloat16},
    {TensorProto::UINT16, at::kUInt16},
    {21, kUInt4},  // newer than the schema that we link
    {22, kInt4},
}};

bool is_onnx_domain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

onnx::ModelProto parse_message(const std::string& bytes, const std::string& source) {
  const google::protobuf::LogSilencer quiet;
  onnx::ModelProto model;
  // A file that is cut between two fields still parses, but the opsets follow the graph.
  if (model.ParseFromString(bytes) && model.graph().output_size() > 0 &&
      model.opset_import_size() > 0) {
    return model;
  }
  if (bytes.empty()) throw InputError("model '{}' is an empty file", source);
  if (bytes.starts_with("PK") || bytes.starts_with('\x80')) {
    throw InputError(
        "model '{}' is not an ONNX file; if it is a PyTorch checkpoint, export it with "
        "torch.onnx.export",
        source);
  }
  throw InputError("model '{}' is not an ONNX file, or is truncated; export or copy it again",
                   source);
}

std::uint64_t parse_size(const std::string& text, const std::string& tensor) {
  std::uint64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc{}) {
    throw InputError("the external data of '{}' has a bad offset or length '{}'", tensor, text);
  }
  return value;
}

bool move_inside(TensorProto& tensor, const fs::path& folder) {
  if (tensor.data_location() != TensorProto::EXTERNAL) return false;
  fs::path location;
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> length;
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = fs::path(entry.value()).lexically_normal();
    if (entry.key() == "offset") offset = parse_size(entry.value(), tensor.name());
    if (entry.key() == "length") length = parse_size(entry.value(), tensor.name());
  }
  if (location.empty() || location.is_absolute() || *location.begin() == "..") {
    throw InputError("the external data of '{}' must lie in the model's folder, not at '{}'",
                     tensor.name(), location.string());
  }
  constexpr std::string_view kKind = "the model's external data";
  if (length) {
    tensor.set_raw_data(read_file_part(folder / location, kKind, offset, *length));
  } else {
    tensor.set_raw_data(read_file(folder / location, kKind).erase(0, offset));
  }
  tensor.clear_external_data();
  tensor.clear_data_location();
  return true;
}

at::Tensor read_tensor(const TensorProto& proto) {
  const at::ScalarType type = scalar_type_from_onnx(proto.data_type());
  const Ints shape(proto.dims().begin(), proto.dims().end());
  double count = 1;
  for (const std::int64_t size : shape) count *= size < 0 ? NAN : static_cast<double>(size);
  const auto copy = [&](const auto& field, at::ScalarType stored) {
    const std::size_t bytes = static_cast<std::size_t>(field.size()) * sizeof(field[0]);
    if (static_cast<double>(bytes) != count * static_cast<double>(c10::elementSize(stored))) {
      throw InputError("tensor '{}' holds {} bytes, which do not fit its shape", proto.name(),
                       bytes);
    }
    at::Tensor tensor = at::empty(shape, stored);
    if (bytes > 0) std::memcpy(tensor.data_ptr(), field.data(), bytes);
    return tensor;
  };
  if (is_four_bit(type)) {
    const std::string pairs =
        proto.has_raw_data() ? proto.raw_data()
                             : std::string(proto.int32_data().begin(), proto.int32_data().end());
    if (static_cast<double>(pairs.size()) != std::ceil(count / 2))
      throw InputError("tensor '{}' holds {} bytes, which do not fit its shape", proto.name(),
                       pairs.size());
    return unpack_nibbles(pairs, shape, type);
  }
  if (proto.has_raw_data()) return copy(proto.raw_data(), type);
  if (type == at::kFloat) return copy(proto.float_data(), type);
  if (type == at::kLong) return copy(proto.int64_data(), type);
  if (type == at::kDouble) return copy(proto.double_data(), type);
  const at::Tensor words = copy(proto.int32_data(), at::kInt);
  return c10::isFloatingType(type) ? words.to(at::kShort).view(type) : words.to(type);
}

Graph read_body(const onnx::GraphProto& proto);

// Nothing for sparse tensors and the like: only operators that we do not run have them.
std::optional<Attribute> read_attribute(const AttributeProto& proto) {
  switch (proto.type()) {
    case AttributeProto::INT:
      return proto.i();
    case AttributeProto::FLOAT:
      return proto.f();
    case AttributeProto::STRING:
      return proto.s();
    case AttributeProto::INTS:
      return Ints(proto.ints().begin(), proto.ints().end());
    case AttributeProto::FLOATS:
      return std::vector<float>(proto.floats().begin(), proto.floats().end());
    case AttributeProto::TENSOR:
      return read_tensor(proto.t());
    case AttributeProto::STRINGS:
      return Names(proto.strings().begin(), proto.strings().end());
    case AttributeProto::GRAPH:
      return std::make_shared<const Graph>(read_body(proto.g()));
    default:
      return std::nullopt;
  }
}

std::set<std::string> given_names(const Graph& graph) {
  std::set<std::string> known = {""};
  for (const Port& input : graph.inputs) known.insert(input.name);
  for (const auto& [name, value] : graph.initializers) known.insert(name);
  return known;
}

void capture(Node& node, const Graph& body) {
  std::set<std::string> known = given_names(body);
  known.insert(node.captures.begin(), node.captures.end());
  const auto use = [&](const std::string& name) {
    if (known.insert(name).second) node.inputs.push_back(node.captures.emplace_back(name));
  };
  for (const Node& inner : body.nodes) {
    std::ranges::for_each(inner.inputs, use);
    known.insert(inner.outputs.begin(), inner.outputs.end());
  }
  std::ranges::for_each(body.output_names(), use);
}

Node read_node(const onnx::NodeProto& proto) {
  Node node{
      is_onnx_domain(proto.domain()) ? proto.op_type() : proto.domain() + "." + proto.op_type(),
      proto.name(),
      {proto.input().begin(), proto.input().end()},
      {proto.output().begin(), proto.output().end()}};
  while (!node.outputs.empty() && node.outputs.back().empty()) node.outputs.pop_back();
  if (node.outputs.empty()) throw InputError("node '{}' ({}) has no output", node.name, node.op);
  for (const AttributeProto& attribute : proto.attribute()) {
    if (auto value = read_attribute(attribute)) node.attributes[attribute.name()] = *value;
  }
  for (const Body& body : node.bodies()) capture(node, *body);
  return node;
}

Port read_port(const onnx::ValueInfoProto& proto) {
  const auto& type = proto.type().tensor_type();
  if (type.elem_type() == TensorProto::UNDEFINED)
    return {proto.name(), at::ScalarType::Undefined, std::nullopt,
            proto.type().SerializeAsString()};
  Port port{proto.name(), scalar_type_from_onnx(type.elem_type())};
  if (!type.has_shape()) return port;
  port.shape.emplace();
  for (const auto& dimension : type.shape().dim()) {
    port.shape->push_back(
        {dimension.dim_value() > 0 ? dimension.dim_value() : -1, dimension.dim_param()});
  }
  return port;
}

void check_ports(const std::vector<Port>& ports) {
  const auto other = std::ranges::find(ports, at::ScalarType::Undefined, &Port::type);
  if (other != ports.end()) throw InputError("'{}' is not a tensor", other->name);
}

void check_links(const Graph& graph) {
  std::set<std::string> known = given_names(graph);
  for (const Node& node : graph.nodes) {
    for (const std::string& input : node.inputs) {
      if (!known.contains(input)) {
        throw InputError("node '{}' reads '{}', which no earlier node makes", node.label(), input);
      }
    }
    for (const std::string& output : node.outputs) {
      if (!known.insert(output).second && !output.empty()) {
        throw InputError("tensor '{}' is made twice", output);
      }
    }
  }
  for (const Port& output : graph.outputs) {
    if (!known.contains(output.name)) throw InputError("no node makes output '{}'", output.name);
  }
}

NamedTensors read_initializers(const onnx::GraphProto& proto) {
  NamedTensors tensors;
  for (const TensorProto& tensor : proto.initializer())
    tensors[tensor.name()] = read_tensor(tensor);
  return tensors;
}

Graph read_body(const onnx::GraphProto& proto) {
  Graph graph{.name = proto.name(), .initializers = read_initializers(proto)};
  for (const auto& input : proto.input()) {
    // Old exporters list the weights as inputs too.
    if (!graph.initializers.contains(input.name())) graph.inputs.push_back(read_port(input));
  }
  for (const auto& output : proto.output()) graph.outputs.push_back(read_port(output));
  for (const auto& node : proto.node()) graph.nodes.push_back(read_node(node));
  return graph;
}

Graph read_graph(const onnx::ModelProto& model) {
  Graph graph = read_body(model.graph());
  graph.opset = 0;
  graph.ir_version = model.ir_version();
  for (const auto& opset : model.opset_import())
    (is_onnx_domain(opset.domain()) ? graph.opset : graph.domains[opset.domain()]) =
        opset.version();
  for (const auto& entry : model.metadata_props()) graph.metadata[entry.key()] = entry.value();
  check_ports(graph.inputs);
  check_ports(graph.outputs);
  check_links(graph);
  return graph;
}

bool move_all_inside(onnx::GraphProto& graph, const fs::path& folder) {
  bool changed = false;
  for (TensorProto& tensor : *graph.mutable_initializer()) changed |= move_inside(tensor, folder);
  for (auto& node : *graph.mutable_node()) {
    for (AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) changed |= move_inside(*attribute.mutable_t(), folder);
      if (attribute.has_g()) changed |= move_all_inside(*attribute.mutable_g(), folder);
    }
  }
  return changed;
}

}  // namespace

at::ScalarType scalar_type_from_onnx(std::int64_t onnx_type) {
  const auto* found = std::ranges::find(kTypes, onnx_type, &TypePair::first);
  if (found == kTypes.end()) throw InputError("ONNX element type {} is not supported", onnx_type);
  return found->second;
}

int onnx_type_of(at::ScalarType type) {
  const auto* found = std::ranges::find(kTypes, type, &TypePair::second);
  if (found == kTypes.end()) throw RunError("ONNX has no element type {}", c10::toString(type));
  return found->first;
}

std::string read_onnx_bytes(const fs::path& path) {
  std::string bytes = read_file(path, "model");
  onnx::ModelProto model = parse_message(bytes, path.string());
  if (!move_all_inside(*model.mutable_graph(), path.parent_path())) return bytes;
  if (model.ByteSizeLong() > kMaxFileBytes) {
    throw InputError("model '{}' is larger than the limit of 2 GiB", path.string());
  }
  return model.SerializeAsString();
}

NamedTensors parse_tensors(const std::string& bytes) {
  onnx::GraphProto proto;
  if (!proto.ParseFromString(bytes)) throw InputError("the stored tensors cannot be read");
  return read_initializers(proto);
}

Graph parse_onnx(const std::string& bytes, const std::string& source) {
  const onnx::ModelProto model = parse_message(bytes, source);
  try {
    return read_graph(model);
  } catch (const InputError& error) {
    throw InputError("cannot read model '{}': {}", source, error.what());
  }
}

}  // namespace bitflock
