#include "bitflock/kernels/depthwise.h"

#include <utility>
#include <vector>

#include "bitflock/kernels/buffer.h"
#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/depthwise.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using std::int64_t;

// Of a line at once. It divides the usual sides, and leaves AVX2 registers for seven taps.
constexpr int64_t kPixels = 7;

int64_t in_whole_tiles(int64_t pixels) { return divide_up(pixels, kPixels) * kPixels; }

Buffer<float> zeros(int64_t count) {
  Buffer<float> values = allocate<float>(count);
  std::fill_n(values.get(), count, 0.0F);
  return values;
}

// The lines of an image that a window is on, as padded floats. Each is converted only once.
class Lines {
 public:
  // `spacing` puts zeros between the source's pixels.
  Lines(const Rows& source, const Sweep& down, const Sweep& across, int64_t spacing = 1)
      : source_(source),
        height_(down.input),
        width_(across.input),
        spacing_(spacing),
        first_(std::max<int64_t>(across.pad, 0)),
        skipped_(std::max<int64_t>(-across.pad, 0)),
        held_((down.kernel - 1) * down.dilation + 1, -1) {
    Sweep tiled = across;
    tiled.output = in_whole_tiles(across.output);
    size_ = std::max(skipped_ + tiled.reach(), first_ + width_ * spacing) * source.channels;
    values_ = zeros(size_ * std::ssize(held_));
  }

  // Null in the padding.
  const float* line(int64_t image, int64_t y) {
    if (y < 0 || y >= height_) return nullptr;
    const int64_t slot = y % std::ssize(held_);
    const int64_t channels = source_.channels;
    float* values = &values_[slot * size_];
    const int64_t pixel = (image * height_ + y) * width_;
    if (std::exchange(held_[slot], pixel) != pixel)
      read_rows(source_, pixel, width_, values + first_ * channels, spacing_ * channels);
    return values + skipped_ * channels;
  }

 private:
  Rows source_;
  int64_t height_;
  int64_t width_;
  int64_t spacing_;
  int64_t first_;
  int64_t skipped_;
  int64_t size_;
  std::vector<int64_t> held_;
  Buffer<float> values_;
};

// One row of a window: a line of the source, and the weights or their sums that go with it.
struct WindowRow {
  const float* line;
  int64_t first_tap;
};

struct LinePass {
  std::span<const WindowRow> rows;
  Sweep across;
  int64_t channels;
};

// With `Kernel` known, a loaded pixel serves all the windows that it is in. 0 takes any window.
template <int64_t Kernel, int64_t Stride, class D>
HWY_INLINE void add_row_of_taps(D d, const LinePass& pass, const float* from, const float* taps,
                                hn::Vec<D> (&sums)[kPixels]) {
  const int64_t channels = pass.channels;
  if constexpr (Kernel == 0) {
    for (int64_t k = 0; k < pass.across.kernel; ++k, from += pass.across.dilation * channels) {
      const auto weights = load(d, taps + k * channels);
      for (int64_t p = 0; p < kPixels; ++p)
        sums[p] = hn::MulAdd(load(d, from + p * pass.across.stride * channels), weights, sums[p]);
    }
  } else {
    hn::Vec<D> weights[Kernel];
    for (int64_t k = 0; k < Kernel; ++k) weights[k] = load(d, taps + k * channels);
#pragma GCC unroll 20
    for (int64_t x = 0; x < (kPixels - 1) * Stride + Kernel; ++x, from += channels) {
      const auto values = load(d, from);
#pragma GCC unroll 7
      for (int64_t p = 0; p < kPixels; ++p) {
        const int64_t k = x - p * Stride;
        if (k >= 0 && k < Kernel) sums[p] = hn::MulAdd(values, weights[k], sums[p]);
      }
    }
  }
}

template <int64_t Kernel, int64_t Stride, class D>
HWY_NOINLINE void sum_taps(D d, const LinePass pass, const float* taps, float* results) {
  const int64_t channels = pass.channels;
  for (int64_t x = 0; x < pass.across.output; x += kPixels) {
    for_vectors(d, channels, [&](int64_t c) HWY_ATTR {
      hn::Vec<D> sums[kPixels];
      for (hn::Vec<D>& sum : sums) sum = hn::Zero(d);
      for (const WindowRow& row : pass.rows)
        add_row_of_taps<Kernel, Stride>(d, pass, row.line + x * pass.across.stride * channels + c,
                                        taps + row.first_tap * channels + c, sums);
#pragma GCC unroll 7
      for (int64_t p = 0; p < kPixels; ++p) store(sums[p], d, results + (x + p) * channels + c);
    });
  }
}

// For one vector of channels, adds to the totals of `Kernel` taps that adjoin.
template <int64_t Kernel, int64_t Stride, class D>
HWY_NOINLINE void correlate(D d, const LinePass pass, const float* line, const float* gradient,
                            float* totals) {
  constexpr int64_t kSets = Kernel <= 3 ? 2 : 1;  // so that enough sums are under way at once
  const int64_t channels = pass.channels;
  const int64_t step = (Stride == 0 ? pass.across.stride : 1) * channels;
  constexpr int64_t kApart = std::max<int64_t>(Stride, 1);
  hn::Vec<D> sums[kSets * Kernel];
  for (hn::Vec<D>& sum : sums) sum = hn::Zero(d);
  for (int64_t first = 0; first < pass.across.output; first += kPixels) {
    hn::Vec<D> factors[kPixels];
    for (int64_t p = 0; p < kPixels; ++p) factors[p] = load(d, gradient + (first + p) * channels);
    const float* from = line + first * kApart * step;
#pragma GCC unroll 20
    for (int64_t x = 0; x < (kPixels - 1) * kApart + Kernel; ++x, from += step) {
      const auto values = load(d, from);
#pragma GCC unroll 7
      for (int64_t p = 0; p < kPixels; ++p) {
        const int64_t k = x - p * kApart;
        if (k < 0 || k >= Kernel) continue;
        sums[p % kSets * Kernel + k] = hn::MulAdd(values, factors[p], sums[p % kSets * Kernel + k]);
      }
    }
  }
#pragma GCC unroll 7
  for (int64_t k = 0; k < Kernel; ++k) {
    float* total = totals + k * hn::Lanes(d);
    store(load(d, total) + (kSets == 1 ? sums[k] : sums[k] + sums[(kSets - 1) * Kernel + k]), d,
          total);
  }
}

// Calls body(tag, kernel, stride), the last two as constants that are 0 for an unusual window.
template <class Body>
HWY_INLINE void with_window(const Sweep& across, int64_t channels, Body body) {
  const hn::ScalableTag<float> widest;
  const auto attempt = [&]<int64_t Kernel, int64_t Stride>() HWY_ATTR {
    const bool fits = across.kernel == Kernel && across.stride == Stride && across.dilation == 1 &&
                      channels >= static_cast<int64_t>(hn::Lanes(widest));
    if (fits)
      body(widest, std::integral_constant<int64_t, Kernel>(),
           std::integral_constant<int64_t, Stride>());
    return fits;
  };
  if (attempt.template operator()<3, 1>() || attempt.template operator()<3, 2>() ||
      attempt.template operator()<5, 1>() || attempt.template operator()<5, 2>() ||
      attempt.template operator()<7, 1>())
    return;
  const std::integral_constant<int64_t, 0> any;
  with_vectors_for(channels, [&](auto d) HWY_ATTR { body(d, any, any); });
}

// `line_at(image, y)` gives the line at a place on the swept axis.
template <class LineAt>
void list_rows(const ConvShape& shape, int64_t line, LineAt line_at, std::vector<WindowRow>& rows) {
  rows.clear();
  for (int64_t tap = 0; tap < shape.rows.kernel; ++tap) {
    const float* own =
        line_at(line / shape.rows.output, shape.rows.source(line % shape.rows.output, tap));
    if (own != nullptr) rows.push_back({own, tap * shape.columns.kernel});
  }
}

template <class LineAt>
void convolve_lines(const ConvShape& shape, LineAt line_at, const float* taps, const Sink& sink) {
  const int64_t width = shape.columns.output;
  const Buffer<float> results = allocate<float>(in_whole_tiles(width) * shape.channels);
  std::vector<WindowRow> rows;
  for (int64_t line = 0; line < shape.batch * shape.rows.output; ++line) {
    list_rows(shape, line, line_at, rows);
    with_window(shape.columns, shape.channels, [&](auto d, auto kernel, auto stride) HWY_ATTR {
      sum_taps<kernel, stride>(d, {rows, shape.columns, shape.channels}, taps, results.get());
    });
    sink(line * width, std::span(results.get(), width * shape.channels));
  }
}

void convolve(const ConvShape& shape, const Rows& input, std::span<const float> taps,
              const Sink& sink) {
  Lines lines(input, shape.rows, shape.columns);
  convolve_lines(shape, std::bind_front(&Lines::line, &lines), taps.data(), sink);
}

// It is a convolution by the mirrored taps, of the gradient with zeros where the strides skipped.
void input_gradient(const ConvShape& shape, const Rows& output_gradient,
                    std::span<const float> taps, const Rows& gradient) {
  ConvShape back = shape;
  for (Sweep* sweep : {&back.rows, &back.columns}) {
    *sweep = {sweep->output,   sweep->input,
              sweep->kernel,   1,
              sweep->dilation, (sweep->kernel - 1) * sweep->dilation - sweep->pad};
  }
  const int64_t channels = shape.channels;
  const Buffer<float> mirrored = allocate<float>(std::ssize(taps));
  for (int64_t tap = 0; tap < shape.taps(); ++tap)
    std::copy_n(&taps[tap * channels], channels, &mirrored[(shape.taps() - 1 - tap) * channels]);
  Lines lines(output_gradient, back.rows, back.columns, shape.columns.stride);
  const auto line_at = [&, stride = shape.rows.stride](int64_t image, int64_t y) {
    return y % stride == 0 ? lines.line(image, y / stride) : nullptr;
  };
  convolve_lines(back, line_at, mirrored.get(), [&](int64_t first, std::span<float> values) {
    write_rows(values, gradient, first);
  });
}

template <int64_t Kernel, int64_t Stride, class D>
void weight_gradient_with(D d, const ConvShape& shape, const Rows& input,
                          const Rows& output_gradient, std::span<float> gradient) {
  const int64_t channels = shape.channels;
  const int64_t width = shape.columns.output;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  // As [vectors][taps][lanes], since vectors may overlap.
  const Buffer<float> totals = zeros(divide_up(channels, lanes) * shape.taps() * lanes);
  const auto total_of = [&](int64_t c, int64_t tap) {
    return &totals[(divide_up(c, lanes) * shape.taps() + tap) * lanes];
  };
  const Buffer<float> factors = zeros(in_whole_tiles(width) * channels);
  Lines lines(input, shape.rows, shape.columns);
  std::vector<WindowRow> rows;
  for (int64_t line = 0; line < shape.batch * shape.rows.output; ++line) {
    list_rows(shape, line, std::bind_front(&Lines::line, &lines), rows);
    read_rows(output_gradient, line * width, width, factors.get(), channels);
    const LinePass pass{rows, shape.columns, channels};
    for_vectors(d, channels, [&](int64_t c) HWY_ATTR {
      constexpr int64_t kAtOnce = std::max<int64_t>(Kernel, 1);
      for (const WindowRow& row : rows) {
        for (int64_t k = 0; k < shape.columns.kernel; k += kAtOnce)
          correlate<kAtOnce, Stride>(d, pass, row.line + k * shape.columns.dilation * channels + c,
                                     &factors[c], total_of(c, row.first_tap + k));
      }
    });
  }
  for_vectors(d, channels, [&](int64_t c) HWY_ATTR {
    for (int64_t tap = 0; tap < shape.taps(); ++tap) {
      for (int64_t i = 0; i < lanes; ++i)
        gradient[(c + i) * shape.taps() + tap] = total_of(c, tap)[i];
    }
  });
}

void weight_gradient(const ConvShape& shape, const Rows& input, const Rows& output_gradient,
                     std::span<float> gradient) {
  with_window(shape.columns, shape.channels, [&](auto d, auto kernel, auto stride) HWY_ATTR {
    weight_gradient_with<kernel, stride>(d, shape, input, output_gradient, gradient);
  });
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(convolve);
HWY_EXPORT(input_gradient);
HWY_EXPORT(weight_gradient);

void depthwise_conv(const ConvShape& shape, const Rows& input, std::span<const float> taps,
                    const Sink& sink) {
  HWY_DYNAMIC_DISPATCH(convolve)(shape, input, taps, sink);
}

void depthwise_input_gradient(const ConvShape& shape, const Rows& output_gradient,
                              std::span<const float> taps, const Rows& gradient) {
  HWY_DYNAMIC_DISPATCH(input_gradient)(shape, output_gradient, taps, gradient);
}

void depthwise_weight_gradient(const ConvShape& shape, const Rows& input,
                               const Rows& output_gradient, std::span<float> gradient) {
  HWY_DYNAMIC_DISPATCH(weight_gradient)(shape, input, output_gradient, gradient);
}

}  // namespace bitflock::kernels
#endif
