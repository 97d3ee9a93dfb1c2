// Each output pixel's window is unrolled into a row, and both gradients are then matrix products:
//   dw = dy' windows      d(windows) = dy w

#include <algorithm>
#include <cstring>
#include <vector>

#include "bitflock/kernels/float_backward.h"
#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/direct_backward.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

class DirectBackward {
 public:
  DirectBackward(const ConvShape& shape, const FloatBackward& data)
      : shape_(shape),
        data_(data),
        window_(shape.taps() * shape.channels),
        blocks_(hwy::DivCeil(window_, kBlock)),
        at_once_(rows_at_once(shape.batch * shape.output_pixels(), kMostPixels)),
        stride_(spread(shape.filters)),
        gradient_(scratch(at_once_ * stride_)),
        panel_(scratch(at_once_ * kBlock)),
        weights_(scratch(blocks_ * shape.filters * kBlock)),
        weight_gradient_(scratch(blocks_ * shape.filters * kBlock)),
        windows_(at_once_ * blocks_ * kBlock),
        sources_(at_once_ * shape.taps()) {}

  void run() {
    if (for_input()) {
      std::ranges::fill(data_.input_gradient, 0.0F);
      for_each_weight_block([&](int64_t plain, int64_t packed) {
        std::memcpy(&weights_[packed], &data_.weights[plain], kBlock * sizeof(float));
      });
    }
    const int64_t total = shape_.batch * shape_.output_pixels();
    for (int64_t first = 0; first < total; first += at_once_)
      add_pixels(first, std::min(at_once_, total - first));
    if (!for_weights()) return;
    for_each_weight_block([&](int64_t plain, int64_t packed) {
      const int64_t width = std::min(kBlock, window_ - plain % window_);
      for (int64_t i = 0; i < width; ++i)
        data_.weight_gradient[plain + i] = weight_gradient_[packed + i] * data_.scale;
    });
  }

 private:
  static constexpr int64_t kMostPixels = 144;

  [[nodiscard]] bool for_input() const { return !data_.input_gradient.empty(); }
  [[nodiscard]] bool for_weights() const { return !data_.weight_gradient.empty(); }

  // Weights are packed as [blocks][filters][kBlock].
  template <class Visit>
  void for_each_weight_block(Visit visit) const {
    for (int64_t k = 0; k < shape_.filters; ++k) {
      for (int64_t block = 0; block < blocks_; ++block)
        visit(k * window_ + block * kBlock, (block * shape_.filters + k) * kBlock);
    }
  }

  void find_sources(int64_t pixel, int64_t* sources) const {
    const Sweep& rows = shape_.rows;
    const Sweep& columns = shape_.columns;
    const int64_t image = pixel / shape_.output_pixels();
    const int64_t row = pixel / columns.output % rows.output;
    const int64_t column = pixel % columns.output;
    for (int64_t down = 0; down < rows.kernel; ++down) {
      for (int64_t across = 0; across < columns.kernel; ++across) {
        const int64_t y = rows.source(row, down);
        const int64_t x = columns.source(column, across);
        *sources++ = rows.holds(y) && columns.holds(x)
                         ? ((image * rows.input + y) * columns.input + x) * shape_.channels
                         : -1;
      }
    }
  }

  void unroll(const int64_t* sources, std::uint8_t* window) const {
    const int64_t channels = shape_.channels;
    const int64_t taps = shape_.taps();
    for (int64_t tap = 0, run = 1; tap < taps; tap += run) {
      run = 1;
      if (sources[tap] < 0) {
        std::memset(window + tap * channels, static_cast<int>(data_.zero_point), channels);
        continue;
      }
      while (tap + run < taps && sources[tap + run] == sources[tap] + run * channels) ++run;
      std::memcpy(window + tap * channels, &data_.codes[sources[tap]], run * channels);
    }
  }

  void add_to_weight_gradient(int64_t block, int64_t pixels, bool is_first) {
    const std::uint8_t* codes = &windows_[block * kBlock];
    float* panel = panel_.get();
    for (int64_t p = 0; p < pixels; ++p, codes += blocks_ * kBlock, panel += kBlock) {
      for (int64_t c = 0; c < kBlock; c += kLanes)
        hn::Store(load_codes(codes + c, data_.zero_point), kFloats, panel + c);
    }
    (is_first ? multiply<Left::transposed, Product::replace>
              : multiply<Left::transposed, Product::add>)(gradient_.get(), stride_, shape_.filters,
                                                          pixels, panel_.get(),
                                                          &weight_gradient_[block * shape_.filters *
                                                                            kBlock]);
  }

  void add_to_input_gradient(int64_t block, int64_t pixels) {
    multiply<Left::plain, Product::replace>(gradient_.get(), stride_, pixels, shape_.filters,
                                            &weights_[block * shape_.filters * kBlock],
                                            panel_.get());
    const int64_t taps = shape_.taps();
    const int64_t* source = &sources_[block * kBlock / shape_.channels];
    float* gradient = &data_.input_gradient[block * kBlock % shape_.channels];
    const float* panel = panel_.get();
    for (int64_t p = 0; p < pixels; ++p, source += taps, panel += kBlock) {
      if (*source < 0) continue;
      for (int64_t c = 0; c < kBlock; c += kLanes) {
        float* at = gradient + *source + c;
        hn::StoreU(hn::LoadU(kFloats, at) + hn::Load(kFloats, panel + c), kFloats, at);
      }
    }
  }

  void add_pixels(int64_t first, int64_t pixels) {
    for (int64_t p = 0; p < pixels; ++p) {
      std::copy_n(&data_.output_gradient[(first + p) * shape_.filters], shape_.filters,
                  &gradient_[p * stride_]);
      find_sources(first + p, &sources_[p * shape_.taps()]);
      if (for_weights()) unroll(&sources_[p * shape_.taps()], &windows_[p * blocks_ * kBlock]);
    }
    for (int64_t block = 0; block < blocks_; ++block) {
      if (for_weights()) add_to_weight_gradient(block, pixels, first == 0);
      if (for_input()) add_to_input_gradient(block, pixels);
    }
  }

  ConvShape shape_;
  FloatBackward data_;
  int64_t window_;  // values in one
  int64_t blocks_;  // of kBlock values, in a window
  int64_t at_once_;
  int64_t stride_;
  Scratch gradient_;  // [pixels][stride_]
  Scratch panel_;     // [pixels][kBlock]
  Scratch weights_;
  Scratch weight_gradient_;
  std::vector<std::uint8_t> windows_;  // [pixels][blocks * kBlock]
  std::vector<int64_t> sources_;       // [pixels][taps]: where each lies in the input, or -1
};

void run_direct(const ConvShape& shape, const FloatBackward& data) {
  DirectBackward(shape, data).run();
}

bool has_wider_vectors() { return hn::Lanes(hn::ScalableTag<float>()) > hn::Lanes(kFloats); }

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(run_direct);
HWY_EXPORT(has_wider_vectors);

bool suits_direct_backward(const ConvShape& shape, bool for_input) {
  // With AVX-512, oneDNN has twice our vector width. Tiny layers do not repay the unrolling.
  constexpr std::int64_t kFewestWeights = 2048;
  return shape.groups == 1 && shape.taps() * shape.channels * shape.filters >= kFewestWeights &&
         (!for_input || shape.channels % 16 == 0) && !HWY_DYNAMIC_DISPATCH(has_wider_vectors)();
}

void direct_backward(const ConvShape& shape, const FloatBackward& data) {
  HWY_DYNAMIC_DISPATCH(run_direct)(shape, data);
}

}  // namespace bitflock::kernels
#endif
