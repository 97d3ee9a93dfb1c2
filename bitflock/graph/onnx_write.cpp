#include <onnx-ml.pb.h>

#include <algorithm>

#include "bitflock/graph/nibbles.h"
#include "bitflock/graph/onnx_file.h"
#include "bitflock/graph/opsets.h"

namespace bitflock {
namespace {

using onnx::AttributeProto;

void write_tensor(const at::Tensor& tensor, onnx::TensorProto& proto) {
  const at::Tensor host = tensor.detach().cpu().contiguous();
  for (const std::int64_t size : host.sizes()) proto.add_dims(size);
  proto.set_data_type(onnx_type_of(host.scalar_type()));
  if (is_four_bit(host.scalar_type())) {
    proto.set_raw_data(pack_nibbles(host));
  } else {
    proto.set_raw_data(host.const_data_ptr(), host.nbytes());
  }
}

// What passes have renamed outside a body, since it was read.
using Renamed = std::map<std::string, std::string>;

std::string current_name(const std::string& name, const Renamed& renamed) {
  return renamed.contains(name) ? renamed.at(name) : name;
}

void write_graph(const Graph& graph, const Renamed& renamed, onnx::GraphProto& proto);

struct AttributeWriter {
  AttributeProto* proto;
  const Renamed& renamed;

  auto operator()(std::int64_t value) const {
    proto->set_i(value);
    return AttributeProto::INT;
  }
  auto operator()(float value) const {
    proto->set_f(value);
    return AttributeProto::FLOAT;
  }
  auto operator()(const std::string& value) const {
    proto->set_s(value);
    return AttributeProto::STRING;
  }
  auto operator()(const Ints& values) const {
    proto->mutable_ints()->Add(values.begin(), values.end());
    return AttributeProto::INTS;
  }
  auto operator()(const std::vector<float>& values) const {
    proto->mutable_floats()->Add(values.begin(), values.end());
    return AttributeProto::FLOATS;
  }
  auto operator()(const at::Tensor& value) const {
    write_tensor(value, *proto->mutable_t());
    return AttributeProto::TENSOR;
  }
  auto operator()(const Names& values) const {
    proto->mutable_strings()->Add(values.begin(), values.end());
    return AttributeProto::STRINGS;
  }
  auto operator()(const Body& body) const {
    write_graph(*body, renamed, *proto->mutable_g());
    return AttributeProto::GRAPH;
  }
};

void write_node(const Node& node, const Renamed& renamed, onnx::NodeProto& proto) {
  const std::size_t dot = node.op.rfind('.');
  if (dot != std::string::npos) proto.set_domain(node.op.substr(0, dot));
  proto.set_op_type(node.op.substr(dot + 1));
  if (!node.name.empty()) proto.set_name(node.name);
  const std::size_t own = node.inputs.size() - node.captures.size();
  for (std::size_t i = 0; i < own; ++i) proto.add_input(current_name(node.inputs[i], renamed));
  Renamed captured;
  for (std::size_t i = 0; i < node.captures.size(); ++i)
    captured[node.captures[i]] = current_name(node.inputs[own + i], renamed);
  for (const std::string& output : node.outputs) proto.add_output(output);
  for (const auto& [key, value] : node.attributes) {
    AttributeProto* attribute = proto.add_attribute();
    attribute->set_name(key);
    attribute->set_type(std::visit(AttributeWriter{attribute, captured}, value));
  }
}

void write_port(const Port& port, onnx::ValueInfoProto& proto) {
  proto.set_name(port.name);
  if (port.type == at::ScalarType::Undefined) {
    if (!port.other_type.empty()) proto.mutable_type()->ParseFromString(port.other_type);
    return;
  }
  auto* type = proto.mutable_type()->mutable_tensor_type();
  type->set_elem_type(onnx_type_of(port.type));
  if (!port.shape) return;
  auto* shape = type->mutable_shape();
  for (const Dimension& dimension : *port.shape) {
    auto* written = shape->add_dim();
    if (dimension.size >= 0) written->set_dim_value(dimension.size);
    if (dimension.size < 0 && !dimension.name.empty()) written->set_dim_param(dimension.name);
  }
}

void write_initializers(const NamedTensors& tensors, onnx::GraphProto& proto) {
  for (const auto& [name, value] : tensors) {
    onnx::TensorProto* tensor = proto.add_initializer();
    tensor->set_name(name);
    write_tensor(value, *tensor);
  }
}

void write_graph(const Graph& graph, const Renamed& renamed, onnx::GraphProto& proto) {
  proto.set_name(graph.name.empty() ? "model" : graph.name);
  for (const Port& input : graph.inputs) write_port(input, *proto.add_input());
  for (Port output : graph.outputs) {
    output.name = current_name(output.name, renamed);
    write_port(output, *proto.add_output());
  }
  for (const Node& node : graph.nodes) write_node(node, renamed, *proto.add_node());
  write_initializers(graph.initializers, proto);
}

bool uses_domain(const Graph& graph, const std::string& domain) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return node.op.starts_with(domain + ".") ||
           std::ranges::any_of(node.bodies(),
                               [&](const Body& body) { return uses_domain(*body, domain); });
  });
}

std::string bytes_of(const google::protobuf::MessageLite& message) {
  if (message.ByteSizeLong() > kMaxFileBytes)
    throw RunError("the model exceeds ONNX's limit of 2 GiB");
  return message.SerializeAsString();
}

}  // namespace

std::string serialize_tensors(const NamedTensors& tensors) {
  onnx::GraphProto proto;
  write_initializers(tensors, proto);
  return bytes_of(proto);
}

std::string serialize_onnx(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (!node.is_any_of({kQuantizer, kBiasQuantizer, kLiveBatchNorm})) continue;
    throw std::logic_error(fmt::format("{} is not standard ONNX; freeze the graph first", node.op));
  }
  return serialize_working_graph(at_file_opset(graph));
}

std::string serialize_working_graph(const Graph& graph) {
  onnx::ModelProto model;
  model.set_ir_version(graph.ir_version);
  model.set_producer_name("bitflock");
  model.add_opset_import()->set_version(graph.opset);
  for (const auto& [domain, version] : graph.domains) {
    if (!uses_domain(graph, domain)) continue;
    auto* opset = model.add_opset_import();
    opset->set_domain(domain);
    opset->set_version(version);
  }
  for (const auto& [key, value] : graph.metadata) {
    auto* entry = model.add_metadata_props();
    entry->set_key(key);
    entry->set_value(value);
  }
  write_graph(graph, {}, *model.mutable_graph());
  return bytes_of(model);
}

}  // namespace bitflock
