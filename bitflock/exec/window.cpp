#include "bitflock/exec/window.h"

#include <ATen/ops/constant_pad_nd.h>

namespace bitflock {
namespace {

using kernels::Sweep;

std::int64_t span_of(const Sweep& sweep) { return (sweep.kernel - 1) * sweep.dilation + 1; }

Sweep sweep_along(const Node& node, std::size_t axis, std::int64_t input, std::int64_t kernel,
                  std::size_t axes = 2) {
  const auto pads = node.attribute<Ints>("pads", Ints(2 * axes, 0));
  Sweep sweep{.input = input,
              .kernel = kernel,
              .stride = node.attribute<Ints>("strides", Ints(axes, 1)).at(axis),
              .dilation = node.attribute<Ints>("dilations", Ints(axes, 1)).at(axis),
              .pad = pads.at(axis),
              .pad_after = pads.at(axis + axes)};
  TORCH_CHECK(kernel > 0 && sweep.stride > 0 && sweep.dilation > 0 && sweep.pad >= 0 &&
                  sweep.pad_after >= 0,
              "its kernel, strides, dilations or pads are out of range");
  const auto automatic = node.attribute<std::string>("auto_pad", "NOTSET");
  if (automatic.starts_with("SAME")) {
    const std::int64_t last_start = (input - 1) / sweep.stride * sweep.stride;
    const std::int64_t total = std::max<std::int64_t>(0, last_start + span_of(sweep) - input);
    sweep.pad = automatic == "SAME_UPPER" ? total / 2 : total - total / 2;
    sweep.pad_after = total - sweep.pad;
  }
  const std::int64_t slack = input + sweep.pad + sweep.pad_after - span_of(sweep);
  const std::int64_t round_up = node.integer("ceil_mode", 0) != 0 ? sweep.stride - 1 : 0;
  TORCH_CHECK(slack + round_up >= 0, "its window is larger than its input of ", input, " pixels");
  sweep.output = (slack + round_up) / sweep.stride + 1;
  // Rounding up never adds a window that starts behind the image.
  if (round_up > 0 && sweep.source(sweep.output - 1, 0) >= input) --sweep.output;
  return sweep;
}

bool pads_evenly(const Sweep& sweep) {
  const std::int64_t slack = sweep.input + 2 * sweep.pad - span_of(sweep);
  return slack >= 0 && slack / sweep.stride + 1 == sweep.output && 2 * sweep.pad <= sweep.kernel;
}

std::int64_t overhang(const Sweep& sweep) {
  return std::max<std::int64_t>(0, sweep.reach() - sweep.pad - sweep.input);
}

}  // namespace

Sweeps sweeps_of(const Node& node, at::IntArrayRef sizes, at::IntArrayRef kernel) {
  TORCH_CHECK(!kernel.empty() && sizes.size() == kernel.size(), "its kernel ", kernel,
              " does not fit a map of ", sizes);
  Sweeps sweeps;
  for (std::size_t axis = 0; axis < kernel.size(); ++axis)
    sweeps.push_back(sweep_along(node, axis, sizes[axis], kernel[axis], kernel.size()));
  return sweeps;
}

at::Tensor padded_for(const Sweeps& sweeps, const at::Tensor& input, const at::Scalar& fill) {
  Ints last_axis_first;
  for (const Sweep& sweep : sweeps)
    last_axis_first.insert(last_axis_first.begin(),
                           {sweep.pad, sweep.reach() - sweep.pad - sweep.input});
  return at::constant_pad_nd(input, last_axis_first, fill);
}

at::Tensor windows_of(const Sweeps& sweeps, at::Tensor padded) {
  for (std::int64_t axis = 2; const Sweep& sweep : sweeps)
    padded =
        padded.unfold(axis++, span_of(sweep), sweep.stride).slice(-1, 0, INT64_MAX, sweep.dilation);
  return padded.flatten(2 + std::ssize(sweeps));
}

kernels::ConvShape conv_shape(const Node& node, at::IntArrayRef input, at::IntArrayRef weights) {
  TORCH_CHECK(input.size() == 4 && weights.size() == 4, "its weights ", weights,
              " do not fit its input ", input);
  const std::int64_t groups = node.integer("group", 1);
  TORCH_CHECK(groups > 0 && input[1] == weights[1] * groups && weights[0] % groups == 0,
              "its weights ", weights, " in ", groups, " groups do not fit its input ", input);
  return {input[0],
          input[1],
          weights[0],
          groups,
          sweep_along(node, 0, input[2], weights[2]),
          sweep_along(node, 1, input[3], weights[3])};
}

kernels::ConvShape filter_shape(const Node& node, at::IntArrayRef weights) {
  constexpr std::int64_t kAnySide = 1 << 20;
  return conv_shape(node, {1, weights[1] * node.integer("group", 1), kAnySide, kAnySide}, weights);
}

kernels::ConvShape pool_shape(const Node& node, at::IntArrayRef input) {
  const auto kernel = node.attribute<Ints>("kernel_shape");
  TORCH_CHECK(input.size() == 4 && kernel.size() == 2, "its kernel does not fit its input ", input);
  const kernels::ConvShape shape{input[0],
                                 input[1],
                                 input[1],
                                 input[1],
                                 sweep_along(node, 0, input[2], kernel[0]),
                                 sweep_along(node, 1, input[3], kernel[1])};
  for (const Sweep& sweep : {shape.rows, shape.columns}) {
    TORCH_CHECK(
        std::max(sweep.pad, sweep.pad_after) < sweep.kernel && sweep.dilation <= sweep.input,
        "some of its windows hold only padding");
  }
  return shape;
}

TorchWindow::TorchWindow(const kernels::ConvShape& shape, bool pad_first)
    : kernel{shape.rows.kernel, shape.columns.kernel},
      stride{shape.rows.stride, shape.columns.stride},
      dilation{shape.rows.dilation, shape.columns.dilation},
      padding{shape.rows.pad, shape.columns.pad} {
  if (!pad_first && pads_evenly(shape.rows) && pads_evenly(shape.columns)) return;
  explicit_pads = {shape.columns.pad, overhang(shape.columns), shape.rows.pad,
                   overhang(shape.rows)};
  if (explicit_pads == Ints(4, 0)) explicit_pads.clear();
  padding = {0, 0};
}

at::Tensor TorchWindow::padded(const at::Tensor& input, const at::Scalar& fill) const {
  return explicit_pads.empty() ? input : at::constant_pad_nd(input, explicit_pads, fill);
}

at::Tensor TorchWindow::unpadded(const at::Tensor& tensor) const {
  if (explicit_pads.empty()) return tensor;
  return tensor.slice(3, explicit_pads[0], tensor.size(3) - explicit_pads[1])
      .slice(2, explicit_pads[2], tensor.size(2) - explicit_pads[3]);
}

}  // namespace bitflock
