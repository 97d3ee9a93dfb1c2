#include "bitflock/exec/integer/onednn.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cstdlib>

#include "bitflock/base/random.h"
#include "bitflock/base/text.h"
#include "bitflock/exec/runtime.h"
#include "bitflock/exec/step.h"
#include "bitflock/exec/window.h"
#include "bitflock/kernels/integer_conv.h"

namespace bitflock {
namespace {

c10::IValue call(const char* name, std::vector<c10::IValue> arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(&arguments);
  return arguments.front();
}

// oneDNN never sees a zero point: the padding holds it, and the bias takes it out again. That
// keeps every layer on the kernels that the start-up test has tried.
TorchWindow window_for(const kernels::ConvShape& shape, int zero_point) {
  return TorchWindow(shape, zero_point != 0);
}

// Large values of one sign, which overflow the 16-bit sums of CPUs without VNNI.
template <class Code>
at::Tensor large_codes(at::IntArrayRef sizes, Random& random) {
  at::Tensor codes = empty_channels_last(sizes, c10::CppTypeToScalarType<Code>::value);
  for (Code& code : elements<Code>(codes)) {
    code = static_cast<Code>(std::numeric_limits<Code>::max() - random.below(32));
  }
  return codes;
}

bool is_exact(std::int64_t channels, std::int64_t kernel, std::int64_t stride, int zero_point) {
  const kernels::Sweep sweep{8, 8 / stride, kernel, stride, 1, kernel / 2, kernel / 2};
  const kernels::ConvShape shape{2, channels, 32, 1, sweep, sweep};
  Random random(Key(0).with(Purpose::probe));
  const at::Tensor codes = large_codes<std::uint8_t>({2, channels, 8, 8}, random);
  const at::Tensor weights = large_codes<std::int8_t>({32, channels, kernel, kernel}, random);
  const at::Tensor expected = empty_channels_last({2, 32, sweep.output, sweep.output}, at::kFloat);
  kernels::integer_conv(shape, elements<std::uint8_t>(codes), zero_point,
                        kernels::pack_filters(shape, elements<std::int8_t>(weights)),
                        elements<float>(expected));
  return OneDnnFilters(shape, weights, zero_point).sums(shape, codes).equal(expected);
}

}  // namespace

OneDnnFilters::OneDnnFilters(const kernels::ConvShape& shape, const at::Tensor& weights,
                             int zero_point)
    : zero_point_(zero_point),
      unit_scales_(at::ones({shape.filters})),
      zero_points_(at::zeros({shape.filters}, at::kLong)),
      offsets_(zero_point == 0 ? at::zeros({shape.filters})
                               : (weights.sum({1, 2, 3}) * -zero_point).to(at::kFloat)) {
  const TorchWindow window = window_for(shape, zero_point);
  Ints sizes = {shape.batch, shape.channels, shape.rows.input, shape.columns.input};
  if (!window.explicit_pads.empty()) {
    sizes[2] += window.explicit_pads[2] + window.explicit_pads[3];
    sizes[3] += window.explicit_pads[0] + window.explicit_pads[1];
  }
  packed_ =
      call("onednn::qconv_prepack", {weights.contiguous(), unit_scales_, 1.0, 0, window.stride,
                                     window.padding, window.dilation, shape.groups, sizes})
          .toTensor();
}

at::Tensor OneDnnFilters::sums(const kernels::ConvShape& shape, const at::Tensor& codes) const {
  const TorchWindow window = window_for(shape, zero_point_);
  return channels_last(
      call("onednn::qconv2d_pointwise",
           {channels_last(window.padded(codes, zero_point_)), 1.0, 0, packed_, unit_scales_,
            zero_points_, offsets_, window.stride, window.padding, window.dilation, shape.groups,
            1.0, 0, at::kFloat, "none", c10::List<std::optional<at::Scalar>>(), ""})
          .toTensor());
}

ConvEngine fastest_conv_engine() {
#ifdef __x86_64__
  static const bool exact = [] {
    try {
      return is_exact(32, 3, 1, 0) && is_exact(64, 1, 1, 0) && is_exact(3, 7, 2, 114);
    } catch (const std::exception&) {
      return false;  // the operators are private, and another LibTorch may lack them
    }
  }();
  if (exact) return ConvEngine::onednn;
#endif
  return ConvEngine::portable;
}

bool computes_in_bfloat16() {
#ifdef __x86_64__
  // LibTorch's own answer includes the AVX-512 CPUs that only emulate it.
  if (!__builtin_cpu_supports("avx512bf16")) return false;
  for (const char* variable : {"ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"}) {
    const char* limit = std::getenv(variable);
    const std::string isa = lower_case(limit == nullptr ? "" : limit);
    if (isa == "avx512_core" || isa == "avx512_core_vnni" || isa.starts_with("avx2")) return false;
  }
  try {
    return call("mkldnn::_is_mkldnn_bf16_supported", {}).toBool();
  } catch (const std::exception&) {
    return false;
  }
#else
  return false;
#endif
}

}  // namespace bitflock
