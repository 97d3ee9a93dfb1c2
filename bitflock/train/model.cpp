#include "bitflock/train/model.h"

#include <ATen/ops/ones.h>

#include <algorithm>

#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

bool takes_scale(const Port& port) { return port.name == "scale_factor"; }

bool takes_size(const Port& port) {
  return std::ranges::count(Names{"im_shape", "image_shape", "orig_target_sizes"}, port.name) > 0;
}

// Hugging Face's name for the pixels that are not padding.
bool takes_mask(const Port& port) {
  return port.name == "pixel_mask" && port.shape && port.shape->size() == 3;
}

// An export may fix its sides at other than the image's.
at::Tensor full_mask(const Port& port, Ints sizes) {
  if (port.shape) {
    for (const std::size_t axis : {1, 2}) {
      if (const std::int64_t size = (*port.shape)[axis].size; size > 0) sizes[axis] = size;
    }
  }
  return at::ones(sizes, port.type);
}

at::Tensor in_type_of(const Port& port, const at::Tensor& values) {
  if (port.type == at::kByte && values.is_floating_point())
    return values.round().clamp(0, 255).to(at::kByte);
  return values.to(port.type);
}

}  // namespace

Feeds feeds_for(const Graph& graph, const Tensors& inputs) {
  Feeds feeds;
  if (inputs.size() == graph.inputs.size()) {
    for (const Port& port : graph.inputs) {
      const at::Tensor& values = inputs[&port - graph.inputs.data()];
      // The ports of a graph's part declare no type.
      feeds[port.name] = port.type == at::ScalarType::Undefined ? values : in_type_of(port, values);
    }
    return feeds;
  }
  if (inputs.size() != 1)
    throw InputError("the model has {} inputs, but the data {}", graph.inputs.size(),
                     inputs.size());
  const at::Tensor& images = inputs.front();
  const Port& main = main_input(graph);
  feeds[main.name] = in_type_of(main, images);
  const bool channels_first = images.size(1) <= 3;
  for (const Port& port : graph.inputs) {
    if (&port == &main) continue;
    Ints sides = images.sizes().slice(channels_first ? 2 : 1, 2).vec();
    if (takes_mask(port)) feeds[port.name] = full_mask(port, {images.size(0), sides[0], sides[1]});
    if (!takes_scale(port) && !takes_size(port)) continue;
    const Ints row = takes_scale(port) ? Ints{1, 1} : sides;
    feeds[port.name] = int_tensor(row).to(port.type).expand({images.size(0), 2});
  }
  return feeds;
}

void require_fed_by_images(const Graph& graph) {
  Graph network = graph;
  network.outputs.clear();
  for (const std::string& name : network_outputs(graph)) network.outputs.push_back({name});
  prune(network);
  const Links links(network);
  for (const Port& port : graph.inputs) {
    if (&port == &main_input(graph) || takes_scale(port) || takes_size(port) || takes_mask(port) ||
        links.readers(port.name).empty())
      continue;
    throw InputError(
        "the model has {} inputs, and images fill only '{}', not '{}'; as data, give .npz files "
        "with an array named after each input",
        graph.inputs.size(), main_input(graph).name, port.name);
  }
}

FixedModel::FixedModel(const Model& model, ThreadPool& threads, Names wanted)
    : ports_{.inputs = model.graph.inputs},
      executor_(model.graph, model.runtime,
                {.wanted = wanted.empty() ? network_outputs(model.graph) : std::move(wanted)}),
      parameters_(executor_.prepare(threads)) {}

}  // namespace bitflock
