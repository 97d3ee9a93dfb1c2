#include "bitflock/kernels/gdn.h"

#include <type_traits>
#include <vector>

#include "bitflock/kernels/matrix_product.h"
#include "bitflock/kernels/rows.h"
#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/gdn.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using std::int64_t;
constexpr int64_t kBlockPixels = 256;

Strided rows_of(const float* values, int64_t count, int64_t channels) {
  return {values, count / channels, channels, channels};
}

template <class Real>
void forward(const Gdn& layer, std::span<const Real> input, std::span<Real> output,
             std::span<Real> factors) {
  const int64_t channels = std::ssize(layer.beta);
  const int64_t block = std::min(kBlockPixels * channels, std::ssize(input));
  std::vector<float> squares(block);
  std::vector<float> norms(block);
  for (int64_t first = 0; first < std::ssize(input); first += block) {
    const int64_t count = std::min(block, std::ssize(input) - first);
    for_lanes(count, [&](auto d, int64_t i) {
      const auto x = load(d, &input[first + i]);
      store(x * x, d, &squares[i]);
    });
    matrix_product(rows_of(squares.data(), count, channels),
                   rows_of(layer.transposed.data(), channels * channels, channels), norms);
    for (int64_t at = 0; at < count; at += channels)
      add_to(std::span(norms).subspan(at, channels), layer.beta.data());
    for_lanes(count, [&](auto d, int64_t i) {
      const auto root = hn::Sqrt(load(d, &norms[i]));
      const auto factor = layer.inverse ? root : hn::Set(d, 1) / root;
      store(load(d, &input[first + i]) * factor, d, &output[first + i]);
      if (!factors.empty()) store(factor, d, &factors[first + i]);
    });
  }
}

template <class Real>
void backward(const Gdn& layer, const GdnPass<Real>& pass) {
  const int64_t channels = std::ssize(layer.beta);
  const int64_t block = std::min(kBlockPixels * channels, std::ssize(pass.input));
  std::vector<float> squares(block);
  std::vector<float> of_norms(block);
  std::vector<float> of_squares(block);
  std::vector<float> of_gamma(channels * channels);
  for (int64_t first = 0; first < std::ssize(pass.input); first += block) {
    const int64_t count = std::min(block, std::ssize(pass.input) - first);
    for_lanes(count, [&](auto d, int64_t i) {
      const auto x = load(d, &pass.input[first + i]);
      const auto factor = load(d, &pass.factors[first + i]);
      const auto slope =
          layer.inverse ? hn::Set(d, 0.5F) / factor : hn::Set(d, -0.5F) * factor * factor * factor;
      store(x * x, d, &squares[i]);
      store(load(d, &pass.gradient[first + i]) * x * slope, d, &of_norms[i]);
    });
    const Strided norms = rows_of(of_norms.data(), count, channels);
    matrix_product(norms, rows_of(layer.gamma.data(), channels * channels, channels), of_squares);
    matrix_product(norms.transposed(), rows_of(squares.data(), count, channels), of_gamma);
    for (int64_t i = 0; i < channels * channels; ++i) pass.of_gamma[i] += of_gamma[i];
    for (int64_t row = 0; row < count; row += channels) {
      for (int64_t c = 0; c < channels; ++c) pass.of_beta[c] += of_norms[row + c];
    }
    for_lanes(count, [&](auto d, int64_t i) {
      const auto x = load(d, &pass.input[first + i]);
      const auto direct = load(d, &pass.gradient[first + i]) * load(d, &pass.factors[first + i]);
      store(hn::MulAdd(x + x, load(d, &of_squares[i]), direct), d, &pass.of_input[first + i]);
    });
  }
}

void forward_floats(const Gdn& layer, std::span<const float> input, std::span<float> output,
                    std::span<float> factors) {
  forward(layer, input, output, factors);
}
void forward_halves(const Gdn& layer, std::span<const Bfloat16> input, std::span<Bfloat16> output,
                    std::span<Bfloat16> factors) {
  forward(layer, input, output, factors);
}
void backward_floats(const Gdn& layer, const GdnPass<float>& pass) { backward(layer, pass); }
void backward_halves(const Gdn& layer, const GdnPass<Bfloat16>& pass) { backward(layer, pass); }

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(forward_floats);
HWY_EXPORT(forward_halves);
HWY_EXPORT(backward_floats);
HWY_EXPORT(backward_halves);

template <class Real>
void gdn(const Gdn& layer, std::span<const Real> input, std::span<Real> output,
         std::span<Real> factors) {
  if constexpr (std::is_same_v<Real, float>) {
    HWY_DYNAMIC_DISPATCH(forward_floats)(layer, input, output, factors);
  } else {
    HWY_DYNAMIC_DISPATCH(forward_halves)(layer, input, output, factors);
  }
}

template <class Real>
void gdn_backward(const Gdn& layer, const GdnPass<Real>& pass) {
  if constexpr (std::is_same_v<Real, float>) {
    HWY_DYNAMIC_DISPATCH(backward_floats)(layer, pass);
  } else {
    HWY_DYNAMIC_DISPATCH(backward_halves)(layer, pass);
  }
}

template void gdn(const Gdn&, std::span<const float>, std::span<float>, std::span<float>);
template void gdn(const Gdn&, std::span<const Bfloat16>, std::span<Bfloat16>, std::span<Bfloat16>);
template void gdn_backward(const Gdn&, const GdnPass<float>&);
template void gdn_backward(const Gdn&, const GdnPass<Bfloat16>&);

}  // namespace bitflock::kernels
#endif
