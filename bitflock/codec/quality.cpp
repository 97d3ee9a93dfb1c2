#include "bitflock/codec/quality.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace bitflock {
namespace {

// Wang, Simoncelli and Bovik's constants.
constexpr std::array kScaleWeights = {0.0448, 0.2856, 0.3001, 0.2363, 0.1333};
constexpr double kLuminanceFloor = 0.01 * 0.01;
constexpr double kContrastFloor = 0.03 * 0.03;
constexpr std::int64_t kWindow = 11;
constexpr double kWindowDeviation = 1.5;

at::Tensor blurred(const at::Tensor& maps) {
  const at::Tensor distances = at::arange(-(kWindow / 2), kWindow / 2 + 1, maps.options());
  const at::Tensor bell = (distances.square() / (-2 * kWindowDeviation * kWindowDeviation)).exp();
  const std::int64_t channels = maps.size(1);
  const at::Tensor taps = (bell / bell.sum()).repeat({channels, 1, 1, 1});
  const auto pass = [&](const at::Tensor& input, const at::Tensor& weights) {
    return at::conv2d(input, weights, {}, 1, at::IntArrayRef{0}, 1, channels);
  };
  return pass(pass(maps, taps), taps.transpose(2, 3));
}

at::Tensor halved(const at::Tensor& maps) {
  return at::avg_pool2d(maps, 2, 2, {maps.size(2) % 2, maps.size(3) % 2});
}

}  // namespace

at::Tensor ms_ssim(const at::Tensor& images, const at::Tensor& originals) {
  // At zero a power's gradient would be infinite.
  constexpr double kLeast = 1e-12;
  at::Tensor x = images;
  at::Tensor y = originals;
  at::Tensor product;
  for (std::size_t scale = 0; scale < kScaleWeights.size(); ++scale) {
    const auto local = blurred(at::cat({x, y, x * x + y * y, x * y}, 1)).chunk(4, 1);
    const at::Tensor squares = local[0].square() + local[1].square();
    const at::Tensor both = local[0] * local[1];
    at::Tensor similarity =
        (2 * (local[3] - both) + kContrastFloor) / (local[2] - squares + kContrastFloor);
    if (scale + 1 == kScaleWeights.size())
      similarity = similarity * (2 * both + kLuminanceFloor) / (squares + kLuminanceFloor);
    const at::Tensor factor = similarity.mean({2, 3}).clamp_min(kLeast).pow(kScaleWeights[scale]);
    product = product.defined() ? product * factor : factor;
    x = halved(x);
    y = halved(y);
  }
  return product.mean(1);
}

double psnr(const at::Tensor& image, const at::Tensor& original) {
  return -10 *
         std::log10(std::max(1e-10, (image - original).square().mean(at::kDouble).item<double>()));
}

}  // namespace bitflock
