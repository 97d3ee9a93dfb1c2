// With z = A dy A', summing over filters for dx and over tiles for dw:
//   dx = B [z * (G w G')] B'      dw = G' [z * (B' x B)] G
// Each of the 36 positions of a transformed tile is one matrix product for dx and one for dw.

#include "bitflock/kernels/float_backward.h"

#include <algorithm>
#include <vector>

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/winograd_backward.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/panels-inl.h"
#include "bitflock/kernels/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

// One matrix for each position of a transformed tile.
struct Planes {
  float* data;
  int64_t row_stride;
  int64_t plane_stride;

  [[nodiscard]] float* plane(int64_t position) const { return data + position * plane_stride; }
  [[nodiscard]] HWY_INLINE auto reader(int64_t row, int64_t column) const {
    return [at = data + row * row_stride + column, stride = plane_stride](int64_t y, int64_t x)
               HWY_ATTR { return hn::Load(kFloats, at + (y * kSide + x) * stride); };
  }
  [[nodiscard]] HWY_INLINE auto writer(int64_t row, int64_t column) const {
    return [at = data + row * row_stride + column, stride = plane_stride](int64_t y, int64_t x,
                                                                          Vector value)
               HWY_ATTR { hn::Store(value, kFloats, at + (y * kSide + x) * stride); };
  }
};

HWY_NOINLINE void transform_output_gradient(const float* gradient, Patch patch, int64_t filters,
                                            Planes planes, int64_t tile) {
  for (int64_t k = 0; k < filters; k += kLanes) {
    const auto load = [&](int64_t y, int64_t x) HWY_ATTR {
      return patch.holds(y, x) ? hn::LoadU(kFloats, gradient + patch.at(y, x) + k)
                               : hn::Zero(kFloats);
    };
    transform<4, kSide, apply_a<Vector>>(load, planes.writer(tile, k));
  }
}

HWY_NOINLINE void transform_input(const FloatBackward& data, int64_t channel, Patch patch,
                                  Planes planes, int64_t tile) {
  const std::uint8_t* codes = data.codes.data();
  const float* input = data.input.data();
  const float zero_point = data.zero_point;
  for (int64_t c = 0; c < kBlock; c += kLanes) {
    const auto load = [&](int64_t y, int64_t x) HWY_ATTR {
      if (!patch.holds(y, x)) return hn::Zero(kFloats);
      const int64_t at = patch.at(y, x) + channel + c;
      return codes != nullptr ? load_codes(codes + at, zero_point) : hn::LoadU(kFloats, input + at);
    };
    transform<kSide, kSide, apply_b_transposed<Vector>>(load, planes.writer(tile, c));
  }
}

HWY_NOINLINE void add_input_gradient(Planes planes, int64_t tile, Patch patch, float* gradient) {
  for (int64_t c = 0; c < kBlock; c += kLanes) {
    const auto add = [&](int64_t y, int64_t x, Vector value) HWY_ATTR {
      if (!patch.holds(y, x)) return;
      float* at = gradient + patch.at(y, x) + c;
      hn::StoreU(hn::LoadU(kFloats, at) + value, kFloats, at);
    };
    transform<kSide, kSide, apply_b<Vector>>(planes.reader(tile, c), add);
  }
}

// A block of channels is one cache line in each tap, too far from the next for the CPU to foresee.
HWY_INLINE void prefetch_later_filter(const float* filter, int64_t filters_left, int64_t channels) {
  constexpr int64_t kAhead = 3;
  if (filters_left <= kAhead) return;
  for (int64_t tap = 0; tap < 9; ++tap) hwy::Prefetch(filter + (9 * kAhead + tap) * channels);
}

HWY_NOINLINE void transform_weights(const float* weights, int64_t filters, int64_t channels,
                                    Planes planes) {
  for (int64_t k = 0; k < filters; ++k, weights += 9 * channels) {
    prefetch_later_filter(weights, filters - k, channels);
    for (int64_t c = 0; c < kBlock; c += kLanes) {
      const auto load = [&](int64_t y, int64_t x) HWY_ATTR {
        return hn::LoadU(kFloats, weights + (y * 3 + x) * channels + c);
      };
      transform<3, kSide, apply_g<Vector>>(load, planes.writer(k, c));
    }
  }
}

HWY_NOINLINE void add_weight_gradient(Planes planes, int64_t filters, int64_t channels, float scale,
                                      Product mode, float* gradient) {
  for (int64_t k = 0; k < filters; ++k, gradient += 9 * channels) {
    prefetch_later_filter(gradient, filters - k, channels);
    for (int64_t c = 0; c < kBlock; c += kLanes) {
      const auto add = [&](int64_t y, int64_t x, Vector value) HWY_ATTR {
        float* at = gradient + (y * 3 + x) * channels + c;
        hn::StoreU(
            times(scale, value, mode == Product::add ? hn::LoadU(kFloats, at) : hn::Zero(kFloats)),
            kFloats, at);
      };
      transform<kSide, 3, apply_g_transposed<Vector>>(planes.reader(k, c), add);
    }
  }
}

class Backward {
 public:
  Backward(const ConvShape& shape, const FloatBackward& data, int64_t most_tiles)
      : shape_(shape), data_(data) {
    const int64_t row = spread(shape.filters);
    gradients_ = {nullptr, row, spread(most_tiles * row)};
    images_ = {nullptr, kBlock, spread(most_tiles * kBlock)};
    filters_ = {nullptr, kBlock, spread(shape.filters * kBlock)};
    storage_ = scratch((kPositions + 1) *
                       (gradients_.plane_stride + images_.plane_stride + filters_.plane_stride));

    gradients_.data = storage_.get();
    filters_.data = gradients_.plane(kPositions);
    images_.data = filters_.plane(kPositions);
  }

  void add_tile(int64_t image, int64_t top, int64_t left) {
    const Sweep& rows = shape_.rows;
    const Sweep& columns = shape_.columns;
    transform_output_gradient(
        data_.output_gradient.data(),
        patch_at(image, top, left, rows.output, columns.output, shape_.filters), shape_.filters,
        gradients_, tiles());
    patches_.push_back(patch_at(image, top - rows.pad, left - columns.pad, rows.input,
                                columns.input, shape_.channels));
  }

  [[nodiscard]] int64_t tiles() const { return static_cast<int64_t>(patches_.size()); }

  void flush() {
    for (int64_t c = 0; c < shape_.channels && tiles() > 0; c += kBlock) flush_channels(c);
    patches_.clear();
    weight_mode_ = Product::add;
  }

 private:
  // Each result overwrites an operand that has been used, which halves the cache that is needed:
  // the input sits one plane above its gradient, and the weights' gradient takes their place.
  void flush_channels(int64_t c) {
    const bool for_input = !data_.input_gradient.empty();
    const bool for_weights = !data_.weight_gradient.empty();
    const int64_t filters = shape_.filters;
    const Planes inputs{images_.plane(1), kBlock, images_.plane_stride};
    if (for_input) transform_weights(&data_.weights[c], filters, shape_.channels, filters_);
    for (int64_t t = 0; for_weights && t < tiles(); ++t) {
      transform_input(data_, c, patches_[t], inputs, t);
    }
    for (int64_t p = 0; p < kPositions; ++p) {
      const float* z = gradients_.plane(p);
      const int64_t stride = gradients_.row_stride;
      if (for_input)
        multiply<Left::plain, Product::replace>(z, stride, tiles(), filters, filters_.plane(p),
                                                images_.plane(p));
      if (for_weights)
        multiply<Left::transposed, Product::replace>(z, stride, filters, tiles(), inputs.plane(p),
                                                     filters_.plane(p));
    }
    for (int64_t t = 0; for_input && t < tiles(); ++t) {
      add_input_gradient(images_, t, patches_[t], &data_.input_gradient[c]);
    }
    if (for_weights) {
      add_weight_gradient(filters_, filters, shape_.channels, data_.scale, weight_mode_,
                          &data_.weight_gradient[c]);
    }
  }

  ConvShape shape_;
  FloatBackward data_;
  Scratch storage_;
  Planes gradients_{};  // [tiles][filters]
  Planes images_{};     // [tiles][kBlock]
  Planes filters_{};    // [filters][kBlock]
  std::vector<Patch> patches_;
  Product weight_mode_ = Product::replace;
};

void backward(const ConvShape& shape, const FloatBackward& data) {
  std::ranges::fill(data.input_gradient, 0.0F);

  const int64_t total =
      shape.batch * hwy::DivCeil(shape.rows.output, 4) * hwy::DivCeil(shape.columns.output, 4);
  // More tiles at once spread the cost of transforming the weights; fewer stay in the cache.
  const int64_t at_once = rows_at_once(total, shape.filters <= 32 ? 36 : 96);
  Backward pass(shape, data, at_once);
  for (int64_t image = 0; image < shape.batch; ++image) {
    for (int64_t top = 0; top < shape.rows.output; top += 4) {
      for (int64_t left = 0; left < shape.columns.output; left += 4) {
        pass.add_tile(image, top, left);
        if (pass.tiles() == at_once) pass.flush();
      }
    }
  }
  pass.flush();
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(backward);

bool suits_winograd(const ConvShape& shape) {
  const auto suits = [](const Sweep& sweep) {
    return sweep.kernel == 3 && sweep.stride == 1 && sweep.dilation == 1 && sweep.output >= 3;
  };
  return shape.groups == 1 && shape.channels % 16 == 0 && shape.filters % 16 == 0 &&
         suits(shape.rows) && suits(shape.columns);
}

void winograd_backward(const ConvShape& shape, const FloatBackward& data) {
  HWY_DYNAMIC_DISPATCH(backward)(shape, data);
}

}  // namespace bitflock::kernels
#endif
