#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "bitflock/base/nesting.h"
#include "bitflock/graph/external_data.h"
#include "bitflock/graph/functions.h"
#include "bitflock/graph/limits.h"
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

constexpr std::size_t kLongestMetadata = 16 << 20;
constexpr double kMostInputValues = 1 << 29;  // 2 GiB of float32

template <class Work>
auto naming_model(const std::string& source, Work work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("cannot read model '{}': {}", source, error.what());
  }
}

onnx::ModelProto parse_message(const std::string& bytes, const std::string& source) {
  naming_model(source, [&] { require_few_parts(bytes); });
  const google::protobuf::LogSilencer quiet;
  onnx::ModelProto model;
  // A file that is cut between two fields still parses, but the opsets follow the graph.
  if (model.ParseFromString(bytes) && model.graph().output_size() > 0 &&
      model.opset_import_size() > 0) {
    return model;
  }
  if (bytes.empty()) throw InputError("model '{}' is an empty file", source);
  if (bytes.starts_with("PK") || bytes.starts_with('\x80'))
    throw InputError(
        "model '{}' is not an ONNX file; if it is a PyTorch checkpoint, export it with "
        "torch.onnx.export",
        source);
  throw InputError("model '{}' is not an ONNX file, or is truncated; export or copy it again",
                   source);
}

// How many values the shape has.
double count_of(const Ints& shape, const std::string& tensor) {
  if (shape.size() > kMostAxes)
    throw InputError("tensor '{}' has more axes than the limit of {}", tensor, kMostAxes);
  // Even an empty tensor has strides, which must not overflow.
  constexpr double kLongestStride = 1e18;
  double stride = 1;
  for (const std::int64_t size : shape) {
    stride *= std::max(static_cast<double>(size), 1.0);
    if (size < 0 || stride > kLongestStride)
      throw InputError("tensor '{}' has the impossible shape {}", tensor, shape);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : stride;
}

at::Tensor read_tensor(const TensorProto& proto) {
  const at::ScalarType type = scalar_type_from_onnx(proto.data_type());
  const Ints shape(proto.dims().begin(), proto.dims().end());
  const double count = count_of(shape, proto.name());
  const auto copy = [&](const auto& field, at::ScalarType stored) {
    const std::size_t bytes = static_cast<std::size_t>(field.size()) * sizeof(field[0]);
    if (static_cast<double>(bytes) != count * static_cast<double>(c10::elementSize(stored)))
      throw InputError("tensor '{}' holds {} bytes, which do not fit its shape", proto.name(),
                       bytes);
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
  if (std::cmp_greater(type.shape().dim_size(), kMostAxes))
    throw InputError("'{}' has more axes than the limit of {}", proto.name(), kMostAxes);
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

// The model is tried on an input of its declared size, before any data is seen.
void check_input_size(const Port& input) {
  double count = 1;
  for (const Dimension& dimension : input.shape.value_or(std::vector<Dimension>{}))
    count *= std::max(static_cast<double>(dimension.size), 1.0);
  if (count > kMostInputValues)
    throw InputError("its input '{}' is {}, which is over the limit of {:.0f} values", input.name,
                     input.shape_text(), kMostInputValues);
}

void check_links(const Graph& graph) {
  std::set<std::string> known = given_names(graph);
  for (const Node& node : graph.nodes) {
    for (const std::string& input : node.inputs) {
      if (!known.contains(input))
        throw InputError("node '{}' reads '{}', which no earlier node makes", node.label(), input);
    }
    for (const std::string& output : node.outputs) {
      if (!known.insert(output).second && !output.empty())
        throw InputError("tensor '{}' is made twice", output);
    }
  }
  for (const Port& output : graph.outputs) {
    if (!known.contains(output.name)) throw InputError("no node makes output '{}'", output.name);
  }
}

// Much of it is JSON, which others go on to parse.
void check_own_metadata(const std::string& key, const std::string& value) {
  if (value.size() > kLongestMetadata)
    throw InputError("its metadata {} is longer than the limit of 16 MiB", key);
  if (line_of_too_many_brackets(value))
    throw InputError("in its metadata {}, {}", key, kNestedTooDeeply);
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
  for (const auto& entry : model.metadata_props()) {
    if (entry.key().starts_with("bitflock.")) check_own_metadata(entry.key(), entry.value());
    graph.metadata[entry.key()] = entry.value();
  }
  std::ranges::for_each(graph.inputs, check_input_size);
  check_ports(graph.inputs);
  check_ports(graph.outputs);
  check_links(graph);
  return graph;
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
  if (!move_external_data_inside(model, path)) return bytes;
  return model.SerializeAsString();
}

NamedTensors parse_tensors(const std::string& bytes) {
  onnx::GraphProto proto;
  if (!proto.ParseFromString(bytes)) throw InputError("the stored tensors cannot be read");
  return read_initializers(proto);
}

Graph parse_onnx(const std::string& bytes, const std::string& source) {
  onnx::ModelProto model = parse_message(bytes, source);
  return naming_model(source, [&] {
    inline_functions(model);
    return read_graph(model);
  });
}

}  // namespace bitflock
