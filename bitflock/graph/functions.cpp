#include "bitflock/graph/functions.h"

#include <map>

#include "bitflock/base/error.h"
#include "bitflock/graph/limits.h"

namespace bitflock {
namespace {

using NodeProtos = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

// What the names inside a function stand for in one call of it.
struct Binding {
  std::string prefix;
  std::map<std::string, std::string> tensors = {{"", ""}};
  std::map<std::string, onnx::AttributeProto> attributes;

  void rename(std::string& tensor) const {
    tensor = tensors.contains(tensor) ? tensors.at(tensor) : prefix + tensor;
  }

  void apply(onnx::NodeProto& node) const {
    if (!node.name().empty()) node.set_name(prefix + node.name());
    for (std::string& input : *node.mutable_input()) rename(input);
    for (std::string& output : *node.mutable_output()) rename(output);
    for (auto& attribute : std::exchange(*node.mutable_attribute(), {})) {
      if (attribute.ref_attr_name().empty()) {
        if (attribute.has_g()) apply(*attribute.mutable_g());
        *node.add_attribute() = attribute;
      } else if (attributes.contains(attribute.ref_attr_name())) {
        (*node.add_attribute() = attributes.at(attribute.ref_attr_name()))
            .set_name(attribute.name());
      }
    }
  }

  void apply(onnx::GraphProto& body) const {
    for (auto& input : *body.mutable_input()) rename(*input.mutable_name());
    for (auto& output : *body.mutable_output()) rename(*output.mutable_name());
    for (auto& tensor : *body.mutable_initializer()) rename(*tensor.mutable_name());
    for (onnx::NodeProto& node : *body.mutable_node()) apply(node);
  }
};

class Inliner {
 public:
  explicit Inliner(const onnx::ModelProto& model) {
    for (const onnx::FunctionProto& function : model.functions())
      functions_[{function.domain(), function.name(), function.overload()}] = &function;
  }

  void expand(NodeProtos& nodes, int depth) {
    for (onnx::NodeProto& node : std::exchange(nodes, {})) add(std::move(node), nodes, depth);
  }

 private:
  void add(onnx::NodeProto node, NodeProtos& nodes, int depth) {
    if (depth > kDeepestCall)
      throw InputError("its functions call each other deeper than the limit of {}", kDeepestCall);
    // A few small functions that call each other can stand for any number of nodes.
    bytes_ += node.ByteSizeLong();
    if (++count_ > kMostNodes || bytes_ > std::size_t{INT32_MAX})
      throw InputError("written out, its functions exceed the limit of {} nodes or 2 GiB",
                       kMostNodes);
    const auto called = functions_.find({node.domain(), node.op_type(), node.overload()});
    if (called == functions_.end()) {
      for (auto& attribute : *node.mutable_attribute()) {
        if (attribute.has_g()) expand(*attribute.mutable_g()->mutable_node(), depth + 1);
      }
      nodes.Add(std::move(node));
      return;
    }
    const Binding binding = bind(node, *called->second);
    for (onnx::NodeProto inner : called->second->node()) {
      binding.apply(inner);
      add(std::move(inner), nodes, depth + 1);
    }
  }

  Binding bind(const onnx::NodeProto& call, const onnx::FunctionProto& function) {
    const std::string& name = call.name().empty() ? call.op_type() : call.name();
    const int earlier = calls_[name]++;
    Binding binding{earlier == 0 ? name + "/" : fmt::format("{}#{}/", name, earlier)};
    for (int i = 0; i < function.input_size(); ++i)
      binding.tensors[function.input(i)] = i < call.input_size() ? call.input(i) : "";
    for (int i = 0; i < std::min(function.output_size(), call.output_size()); ++i) {
      if (!call.output(i).empty()) binding.tensors[function.output(i)] = call.output(i);
    }
    for (const auto& fallback : function.attribute_proto())
      binding.attributes[fallback.name()] = fallback;
    for (const auto& given : call.attribute()) binding.attributes[given.name()] = given;
    return binding;
  }

  std::map<std::tuple<std::string, std::string, std::string>, const onnx::FunctionProto*>
      functions_;
  std::map<std::string, int> calls_;
  std::int64_t count_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace

void inline_functions(onnx::ModelProto& model) {
  if (model.functions().empty()) return;
  Inliner(model).expand(*model.mutable_graph()->mutable_node(), 0);
  // The model's own versions come last, and so count.
  const auto own = std::exchange(*model.mutable_opset_import(), {});
  for (const onnx::FunctionProto& function : model.functions())
    model.mutable_opset_import()->MergeFrom(function.opset_import());
  model.mutable_opset_import()->MergeFrom(own);
  model.clear_functions();
}

}  // namespace bitflock
