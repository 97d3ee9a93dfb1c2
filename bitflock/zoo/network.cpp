#include "bitflock/zoo/network.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <fmt/ranges.h>

#include <cmath>

namespace bitflock {
namespace {

Port port_of(const std::string& name, const Ints& sizes) {
  std::vector<Dimension> shape = {{-1, "N"}};
  for (const std::int64_t size : sizes) shape.push_back({size});
  return {name, at::kFloat, shape};
}

// Filters for RGB, for gray or for two frames. They start by passing over the earlier frame.
at::Tensor for_channels(at::Tensor filters, std::int64_t channels) {
  if (channels % 3 != 0) filters = filters.sum(1, true);
  return channels % 2 == 0 ? at::cat({filters, at::zeros_like(filters)}, 1) : filters;
}

}  // namespace

Network::Network(const std::string& name, const ZooRequest& request, std::int64_t coarsest)
    : request_(request),
      pretrained_(request.pretrained),
      coarsest_(coarsest),
      graph_{.name = name,
             .inputs = {port_of("input", {request.channels, request.height, request.width})}},
      builder_(graph_) {}

Feature Network::input() const {
  return {"input", request_.channels, request_.height, request_.width};
}

std::string Network::parameter(const std::string& name, at::Tensor fresh) {
  if (pretrained_ == nullptr) return constant(name, std::move(fresh));
  const auto found = pretrained_->tensors.find(name);
  if (found == pretrained_->tensors.end())
    throw InputError("weights '{}' lack '{}'", pretrained_->source, name);
  const bool reads_image = graph_.nodes.empty() && found->second.dim() == 4 &&
                           found->second.size(0) == fresh.size(0) && found->second.size(1) == 3;
  const at::Tensor value = reads_image ? for_channels(found->second, fresh.size(1)) : found->second;
  if (value.sizes() != fresh.sizes())
    throw InputError("in weights '{}', '{}' is {}, but zoo:{} needs {}", pretrained_->source, name,
                     value.sizes().vec(), pretrained_->architecture, fresh.sizes().vec());
  return constant(name, fresh.copy_(value));
}

std::string Network::draw(const std::string& layer, const Ints& sizes, double deviation) {
  return parameter(layer + ".weight",
                   normal_tensor(sizes, deviation, request_.key.with(layers_++)));
}

Feature Network::apply(std::string_view op, const Feature& input, const std::string& name,
                       const Names& operands, Attributes attributes) {
  Names inputs = {input.name};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  Feature output = input;
  output.name = builder_.node(op, name, inputs, std::move(attributes));
  return output;
}

Feature Network::conv(const Feature& input, const std::string& name, Filters filters) {
  const std::int64_t stride = input.stride < coarsest_ ? filters.stride : 1;
  const std::int64_t inputs = filters.depthwise ? 1 : input.channels;
  const std::int64_t dilation = filters.size > 1 ? input.dilation : 1;
  Attributes attributes = {{"kernel_shape", Ints(2, filters.size)},
                           {"pads", Ints(4, filters.size / 2 * dilation)},
                           {"strides", Ints(2, stride)}};
  if (dilation > 1) attributes["dilations"] = Ints(2, dilation);
  if (filters.depthwise) attributes["group"] = input.channels;
  const std::string weights =
      draw(name, {filters.count, inputs, filters.size, filters.size},
           std::sqrt(2.0 / static_cast<double>(filters.size * filters.size * inputs)));
  return {apply("Conv", input, name, {weights}, attributes).name,
          filters.count,
          (input.height + stride - 1) / stride,
          (input.width + stride - 1) / stride,
          input.stride * stride,
          input.dilation * filters.stride / stride};
}

Feature Network::norm(const Feature& input, const std::string& name) {
  return apply("BatchNormalization", input, name,
               {parameter(name + ".weight", at::ones({input.channels})),
                parameter(name + ".bias", at::zeros({input.channels})),
                parameter(name + ".running_mean", at::zeros({input.channels})),
                parameter(name + ".running_var", at::ones({input.channels}))});
}

Feature Network::relu6(const Feature& input, const std::string& name) {
  return apply("Clip", input, name,
               {constant(name + ".low", at::scalar_tensor(0)),
                constant(name + ".high", at::scalar_tensor(6))});
}

Feature Network::last_conv(const Feature& input, const std::string& name, std::int64_t channels,
                           double bias) {
  constexpr double kDeviation = 0.01;
  Feature output = apply("Conv", input, name,
                         {draw(name, {channels, input.channels, 1, 1}, kDeviation),
                          constant(name + ".bias", at::full({channels}, bias, at::kFloat))},
                         {{"kernel_shape", Ints{1, 1}}});
  output.channels = channels;
  return output;
}

void Network::add_output(const Feature& feature) {
  graph_.outputs.push_back(
      port_of(feature.name, {feature.channels, feature.height, feature.width}));
}

void Network::add_classifier(const Feature& input, const std::string& name) {
  const std::int64_t classes = request_.classes;
  if (pretrained_ != nullptr && pretrained_->classes() != classes) leave_encoder();
  const Feature features = apply("Flatten", apply("GlobalAveragePool", input, "pool"), "features");
  apply("Gemm", features, "logits",
        {draw(name, {classes, input.channels}, std::sqrt(1 / static_cast<double>(input.channels))),
         parameter(name + ".bias", at::zeros({classes}))},
        {{"transB", std::int64_t{1}}});
  graph_.outputs = {port_of("logits", {classes})};
}

}  // namespace bitflock
