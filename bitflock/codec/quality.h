#pragma once

#include <ATen/core/Tensor.h>

namespace bitflock {

/// Five scales need images whose sides are at least this long.
inline constexpr std::int64_t kLeastSsimSide = 161;

/// Of each pair of images, as [images, channels, height, width] from 0 to 1. It has a gradient.
at::Tensor ms_ssim(const at::Tensor& images, const at::Tensor& originals);

/// In dB, and 100 at most.
double psnr(const at::Tensor& image, const at::Tensor& original);

}  // namespace bitflock
