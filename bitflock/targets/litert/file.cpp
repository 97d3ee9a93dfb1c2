// model.tflite: its inputs and outputs, and the description that follows the model.

#include <ATen/ops/ones.h>

#include <nlohmann/json.hpp>

#include "bitflock/data/bounded_yaml.h"
#include "bitflock/data/zip_member.h"
#include "bitflock/graph/builder.h"
#include "bitflock/targets/fixed_sizes.h"
#include "bitflock/targets/litert/lowering.h"
#include "bitflock/targets/target.h"

namespace bitflock {
namespace litert {
namespace {

// Ultralytics reads the boxes and keypoints of a .tflite file as fractions of the input's sides.
Placed as_ultralytics_reads(Network& network, const Graph& graph, Placed output) {
  const auto stated = [&](const char* key) {
    return graph.metadata.contains(key) ? graph.metadata.at(key) : "";
  };
  const Ints image = network.shape(network.subgraph.inputs[0]);
  const Ints sizes = network.sizes(output);
  if (stated("author") != "Ultralytics" || sizes.size() != 3 || image.size() != 4 ||
      network.coding(output.id).widened(at::kFloat).type != at::kFloat)
    return output;
  const std::int64_t axis = stated("end2end") == "True" ? 2 : 1;
  const at::Tensor factors = at::ones({sizes[axis]});
  const auto divide = [&](std::int64_t start, std::int64_t end, std::int64_t step) {
    factors.slice(0, start, end, step).div_(image[2]);
    factors.slice(0, start + 1, end, step).div_(image[1]);
  };
  divide(0, 4, 2);
  if (const YAML::Node points = load_bounded_yaml(stated("kpt_shape")); points.size() == 2) {
    const auto each = points[1].as<std::int64_t>(3);
    divide(sizes[axis] - points[0].as<std::int64_t>(0) * each, sizes[axis], each);
  }
  output = network.as(output, {});
  Ints shape(3, 1);
  shape[output.place_of(axis)] = sizes[axis];
  output.id = network.add(kMul, {output.id, network.constant(factors.view(shape), {})},
                          network.shape(output.id), {});
  return output;
}

class FileWriter {
 public:
  FileWriter(const Graph& graph, const Settings& settings)
      : graph_(graph), takes_codes_(settings.is("quant.io", "int8")), lowering_(graph, network_) {}

  std::string run() {
    for (const Port& port : graph_.inputs) add_input(port);
    lowering_.run();
    Ids kept;
    for (const Port& port : graph_.outputs) add_output(port);
    for (const std::string& name : network_outputs(graph_)) {
      if (tensors_.contains(name) || !lowering_.has(name)) continue;
      describe(name, lowering_.value(name));
      kept.push_back(lowering_.value(name).id);
    }
    nlohmann::json description = graph_.metadata;
    for (const auto& [name, value] : tensors_)
      description["bitflock.tensors"][name] = {{"name", tensor(value.id).name},
                                               {"axes", value.order}};
    return serialize(network_.subgraph, kept) +
           zip_of("metadata.json",
                  description.dump(1, ' ', false, nlohmann::json::error_handler_t::replace));
  }

 private:
  Tensor& tensor(Id id) { return network_.subgraph.tensors[id]; }
  void describe(const std::string& name, const Placed& value) { tensors_[name] = value; }

  void add_input(const Port& port) {
    const Ints sizes = lowering_.sizes(port.name);
    const Ints order = is_nchw(port) ? nhwc() : counting(sizes.size());
    Coding coding = lowering_.coding_after(port.name);
    if (!takes_codes_) coding = coding.widened(at::kFloat);
    const Placed input = {network_.tensor(stored(sizes, order), coding), order};
    tensor(input.id).name = port.name;
    network_.subgraph.inputs.push_back(input.id);
    lowering_.set(port.name, input);
    describe(port.name, input);
  }

  // Maps are NHWC where the inputs are, whatever order they were made in.
  [[nodiscard]] bool gives_map(const Placed& output) const {
    return output.order.size() == 4 && output.order != counting(4) && is_nchw(main_input(graph_));
  }

  void add_output(const Port& port) {
    network_.stem = port.name;
    const Placed made = lowering_.value(port.name);
    const Placed scaled =
        &port == graph_.outputs.data() ? as_ultralytics_reads(network_, graph_, made) : made;
    Placed output =
        network_.in_order(scaled, gives_map(made) ? nhwc() : counting(made.order.size()));
    if (!takes_codes_) output = network_.as(output, network_.coding(output.id).widened(at::kFloat));
    Subgraph& subgraph = network_.subgraph;
    // Each needs a tensor of its own.
    if (network_.producer(output.id) == nullptr ||
        std::ranges::count(subgraph.outputs, output.id) > 0)
      output.id = network_.add(kReshape, {output.id, network_.numbers(network_.shape(output.id))},
                               network_.shape(output.id), network_.coding(output.id));
    tensor(output.id).name = port.name;
    subgraph.outputs.push_back(output.id);
    describe(port.name, scaled.id == made.id ? output : made);
  }

  const Graph& graph_;
  bool takes_codes_;
  Network network_;
  Lowering lowering_;
  std::map<std::string, Placed> tensors_;  // where those of the ONNX file are
};

}  // namespace
}  // namespace litert

std::string litert_model(const Graph& graph, const std::string& /*stem*/,
                         const Settings& settings) {
  return litert::FileWriter(with_fixed_sizes(graph, settings), settings).run();
}

}  // namespace bitflock
