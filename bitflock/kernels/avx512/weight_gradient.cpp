// The weights' gradient: a tile's rows are filters, its lanes part of a window, and its terms
// pixels. A word holds the same value of two or four images, so that neither a tap's offset nor a
// stride ever splits one.

#include <cstring>
#include <numeric>
#include <type_traits>

#include "bitflock/kernels/avx512/lanes.h"
#include "bitflock/kernels/avx512/tile.h"
#include "bitflock/kernels/dense_conv.h"

namespace bitflock::kernels {
namespace {

using namespace avx512;

// Of the input, which every tile of filters reads again from the second-level cache.
constexpr int64_t kChunkBytes = 600 << 10;

// The operands in bfloat16. Whole steps of codes are exact in it, so their scale comes last.
template <class Stored>
struct InBfloat16 {
  static constexpr int kImages = 2;
  static constexpr Words kWords = Words::bfloat16;
  const ScaledInput<Stored>& input;
  std::span<const Bfloat16> gradient;

  [[nodiscard]] static std::uint32_t padding() { return 0; }
  [[nodiscard]] BITFLOCK_AVX512 __m512i input_bits(int64_t at, Mask mask) const {
    const __m512i stored = widened(&input.values[at], mask);
    if constexpr (std::is_same_v<Stored, Bfloat16>) return stored;
    const __m512i steps = _mm512_sub_epi32(stored, _mm512_set1_epi32(input.zero_point));
    return _mm512_srli_epi32(_mm512_castps_si512(_mm512_cvtepi32_ps(steps)), 16);
  }
  /// Makes a gradient's words from `bits(image of the group)`.
  struct Packer {
    template <class Bits>
    BITFLOCK_AVX512 __m512i operator()(Bits bits, int64_t /*filter*/) const {
      return joined<kImages>(bits);
    }
  };
  [[nodiscard]] static Packer packer() { return {}; }
  void take_back(Packer /*used*/) {}
  void begin_chunk() {}
  [[nodiscard]] BITFLOCK_AVX512 __m512 real(const std::int32_t* sums, int64_t /*filter*/) const {
    return _mm512_load_ps(sums) * input.scale;
  }
};

class InInt8 {
 public:
  static constexpr int kImages = 4;
  static constexpr Words kWords = Words::unsigned_right;

  std::span<const Bfloat16> gradient;

  BITFLOCK_AVX512 InInt8(const ConvShape& shape, const ScaledInput<std::uint8_t>& input,
                         const NoisyGradient& noisy)
      : gradient(noisy.values),
        input_(input),
        dither_(noisy.key.with(0).with(1)),
        steps_(divide_up(shape.filters, kLanes) * kLanes),
        units_(shape.filters),
        totals_(divide_up(shape.filters, kLanes) * kLanes) {
    for (int64_t image = 0; image < shape.batch; ++image) {
      for (int64_t k = 0; k < shape.filters; ++k) {
        const float own = noisy.largest[image * shape.filters + k];
        if (own > units_[k] || std::isnan(own)) units_[k] = own;
      }
    }
    for (int64_t k = 0; k < shape.filters; ++k) {
      steps_[k] = steps_per_unit(units_[k]);
      units_[k] *= input.scale / Dither::kMostSteps;
    }
  }

  [[nodiscard]] std::uint32_t padding() const { return input_.zero_point * 0x01010101U; }
  [[nodiscard]] BITFLOCK_AVX512 __m512i input_bits(int64_t at, Mask mask) const {
    return widened(&input_.values[at], mask);
  }
  struct Packer {
    Dither dither;
    const float* steps;
    std::int32_t* totals;

    template <class Bits>
    BITFLOCK_AVX512 __m512i operator()(Bits bits, int64_t filter) {
      const __m512 factors = _mm512_loadu_ps(steps + filter);
      const __m512i words = joined<kImages>([&](int i) BITFLOCK_AVX512 {
        return dither.round(_mm512_castsi512_ps(_mm512_slli_epi32(bits(i), 16)) * factors);
      });
      const __m512i before = _mm512_loadu_si512(totals + filter);
      _mm512_storeu_si512(totals + filter, _mm512_dpbusd_epi32(before, _mm512_set1_epi8(1), words));
      return words;
    }
  };
  [[nodiscard]] BITFLOCK_AVX512 Packer packer() { return {dither_, steps_.data(), totals_.data()}; }
  BITFLOCK_AVX512 void take_back(const Packer& used) { dither_ = used.dither; }
  void begin_chunk() { std::ranges::fill(totals_, 0); }
  [[nodiscard]] BITFLOCK_AVX512 __m512 real(const std::int32_t* sums, int64_t filter) const {
    const __m512i zero_sums = _mm512_set1_epi32(totals_[filter] * input_.zero_point);
    return _mm512_cvtepi32_ps(_mm512_sub_epi32(_mm512_load_si512(sums), zero_sums)) *
           units_[filter];
  }

 private:
  const ScaledInput<std::uint8_t>& input_;
  Dither dither_;
  std::vector<float> steps_;
  std::vector<float> units_;
  std::vector<std::int32_t> totals_;  // of the chunk's rounded gradients
};

// It works through chunks: some groups of images that share words, or some rows of one group.
// The input is laid out in planes of 16 channels, or in one plane if it has only a few.
template <class Operands>
class WeightGradient {
 public:
  WeightGradient(const ConvShape& shape, Operands& operands, std::span<float> result)
      : shape_(shape),
        operands_(operands),
        result_(result),
        narrow_(shape.channels < kLanes && shape.columns.dilation == 1),
        pixel_words_(narrow_ ? shape.channels : kLanes),
        planes_(divide_up(shape.channels, kLanes)),
        width_(std::max(shape.columns.reach(), shape.columns.pad + shape.columns.input)) {
    const int64_t filter_planes = divide_up(shape.filters, kLanes);
    const int64_t row_bytes = shape.rows.stride * width_ * planes_ * pixel_words_ * 4 +
                              shape.columns.output * filter_planes * kCacheLine / 2;
    rows_ = even_part(shape.rows.output, kChunkBytes / row_bytes);
    Sweep band = shape.rows;
    band.output = rows_;
    height_ = band.reach();
    groups_ = even_part(divide_up(shape.batch, kImages),
                        kChunkBytes * shape.rows.stride / (row_bytes * height_));
    if (rows_ < shape.rows.output) groups_ = 1;
    // An odd count of lines keeps the planes out of each other's cache sets.
    plane_words_ = (divide_up(groups_ * height_ * width_ * pixel_words_, kLanes) | 1) * kLanes;
    inputs_ = allocate<std::uint32_t>(planes_ * plane_words_ + kLanes);
    std::fill_n(inputs_.get(), planes_ * plane_words_ + kLanes, operands_.padding());
    filter_words_ = (groups_ * rows_ * shape.columns.output | 1) * kLanes;
    gradients_ = allocate<std::uint32_t>(filter_planes * filter_words_);
    terms_.reserve(groups_ * rows_ * shape.columns.output);
    list_vectors();
  }

  void run() {
    for (int64_t image = 0; image < shape_.batch; image += groups_ * kImages) {
      for (int64_t top = 0; top < shape_.rows.output; top += rows_) {
        count_ = 0;
        operands_.begin_chunk();
        for (int64_t group = 0; group < groups_ && image + group * kImages < shape_.batch; ++group)
          lay_out(group, image + group * kImages, top);
        for (int64_t filter = 0; filter < shape_.filters; filter += kTileRows)
          multiply_filters(filter, image > 0 || top > 0);
      }
    }
  }

 private:
  static constexpr int kImages = Operands::kImages;

  struct Vector {
    int64_t source;  // in words
    int64_t result;
    Mask mask;
  };

  void list_vectors() {
    const Sweep& columns = shape_.columns;
    const int64_t taps_per_run = narrow_ ? columns.kernel : 1;
    for (int64_t plane = 0; plane < planes_; ++plane) {
      const int64_t run = taps_per_run * std::min(kLanes, shape_.channels - plane * kLanes);
      for (int64_t tap = 0; tap < shape_.taps(); tap += taps_per_run) {
        const int64_t pixel = tap / columns.kernel * shape_.rows.dilation * width_ +
                              tap % columns.kernel * columns.dilation;
        for (int64_t at = 0; at < run; at += kLanes) {
          vectors_.push_back({plane * plane_words_ + pixel * pixel_words_ + at,
                              tap * shape_.channels + plane * kLanes + at, first_lanes(run - at)});
        }
      }
    }
  }

  void lay_out(int64_t group, int64_t image, int64_t top) {
    for (int64_t row = 0; row < height_; ++row) {
      const int64_t start = ((group * height_ + row) * width_ + shape_.columns.pad) * pixel_words_;
      lay_out_input(image, shape_.rows.source(top, 0) + row, &inputs_[start]);
    }
    for (int64_t row = 0; row < std::min(rows_, shape_.rows.output - top); ++row) {
      lay_out_gradient(image, top + row, &gradients_[count_ * kLanes]);
      const int64_t start = (group * height_ + row * shape_.rows.stride) * width_;
      const int64_t first = count_;
      count_ += shape_.columns.output;
      // Every chunk has the same terms, though a last one may have fewer.
      for (int64_t term = std::ssize(terms_); term < count_; ++term) {
        terms_.push_back({term * kCacheLine,
                          (start + (term - first) * shape_.columns.stride) * pixel_words_ * 4});
      }
    }
  }

  BITFLOCK_AVX512 void lay_out_input(int64_t image, int64_t row, std::uint32_t* to) const {
    const int64_t row_size = shape_.columns.input * shape_.channels;
    if (!shape_.rows.holds(row)) {
      for (int64_t plane = 0; plane < planes_; ++plane) {
        std::fill_n(to + plane * plane_words_, shape_.columns.input * pixel_words_,
                    operands_.padding());
      }
      return;
    }
    // An image that the group lacks repeats the last one, and meets a gradient of zero.
    std::array<int64_t, kImages> starts{};
    for (int i = 0; i < kImages; ++i)
      starts[i] = (std::min(image + i, shape_.batch - 1) * shape_.rows.input + row) * row_size;
    const Operands& operands = operands_;
    const auto copy = [&](int64_t from, std::uint32_t* place, Mask mask) BITFLOCK_AVX512 {
      const auto bits = [&](int i)
                            BITFLOCK_AVX512 { return operands.input_bits(starts[i] + from, mask); };
      _mm512_mask_storeu_epi32(place, mask, joined<kImages>(bits));
    };
    if (narrow_) {
      for (int64_t at = 0; at < row_size; at += kLanes)
        copy(at, to + at, first_lanes(row_size - at));
      return;
    }
    const int64_t channels = shape_.channels;
    for (int64_t c = 0; c < channels; c += kLanes, to += plane_words_) {
      const Mask mask = first_lanes(channels - c);
      std::uint32_t* place = to;
      for (int64_t at = c; at < row_size; at += channels, place += kLanes) copy(at, place, mask);
    }
  }

  BITFLOCK_AVX512 void lay_out_gradient(int64_t image, int64_t row, std::uint32_t* to) {
    const int64_t filters = shape_.filters;
    const int64_t row_size = shape_.columns.output * filters;
    const int64_t image_size = shape_.rows.output * row_size;
    const int64_t images = shape_.batch - image;
    const int64_t apart = filter_words_;
    const Bfloat16* from = &operands_.gradient[image * image_size + row * row_size];
    auto packer = operands_.packer();
    for (const Bfloat16* const end = from + row_size; from != end; from += filters, to += kLanes) {
      std::uint32_t* place = to;
      for (int64_t k = 0; k < filters; k += kLanes, place += apart) {
        const Mask mask = first_lanes(filters - k);
        const auto bits = [&](int i) BITFLOCK_AVX512 {
          return i < images ? widened(from + i * image_size + k, mask) : _mm512_setzero_si512();
        };
        _mm512_store_si512(place, packer(bits, k));
      }
    }
    operands_.take_back(packer);
  }

  BITFLOCK_AVX512 void multiply_filters(int64_t first, bool adds) {
    const int64_t window = shape_.taps() * shape_.channels;
    const int64_t rows = std::min(kTileRows, shape_.filters - first);
    Tile tile;
    for (int64_t r = 0; r < kTileRows; ++r) {
      tile.left[r] = reinterpret_cast<const std::byte*>(
          &gradients_[first / kLanes * filter_words_ + first % kLanes + r]);
    }
    for (std::span<const Vector> left = vectors_; !left.empty();
         left = left.subspan(tile.vectors)) {
      tile.vectors = vectors_for_tile(std::ssize(left));
      for (int64_t v = 0; v < tile.vectors; ++v) {
        tile.right[v] = reinterpret_cast<const std::byte*>(&inputs_[left[v].source]);
        for (int64_t r = 0; r < rows; ++r)
          __builtin_prefetch(&result_[(first + r) * window + left[v].result], 1, 2);
      }
      multiply(Operands::kWords, std::span(terms_).first(count_), tile);
      for (int64_t v = 0; v < tile.vectors; ++v) {
        const Mask mask = left[v].mask;
        float* to = &result_[first * window + left[v].result];
        for (int64_t r = 0; r < rows; ++r, to += window) {
          const __m512 sum = operands_.real(tile.sums[v][r], first + r);
          store(adds ? sum + load(to, mask) : sum, to, mask);
        }
      }
    }
  }

  const ConvShape& shape_;
  Operands& operands_;
  std::span<float> result_;
  bool narrow_;
  int64_t pixel_words_;
  int64_t planes_;
  int64_t width_;   // of the padded input
  int64_t height_;  // of a chunk's padded input
  int64_t rows_;    // of a chunk's output
  int64_t groups_;
  int64_t plane_words_;
  int64_t filter_words_;
  Buffer<std::uint32_t> inputs_;     // [planes][groups][height][width][pixel words]
  Buffer<std::uint32_t> gradients_;  // [filters / 16][terms][16]
  std::vector<Vector> vectors_;
  std::vector<Term> terms_;
  int64_t count_ = 0;  // of the chunk's terms
};

// Without their signs, bfloat16 numbers are ordered as their bits are, and NaN comes last.
BITFLOCK_AVX512 void find_largest(const Bfloat16* values, int64_t pixels, int64_t filters,
                                  float* largest) {
  // Rows are taken together until they fill whole vectors, so that it reads along memory.
  const int64_t period = std::lcm(filters, 2 * kLanes);
  std::vector<std::uint16_t> bits(period);
  for (int64_t at = 0, place = 0; at < pixels * filters; at += 2 * kLanes) {
    __builtin_prefetch(values + at + kFetchedAhead);
    const __mmask32 mask = ~0U >> std::max<int64_t>(0, at + 2 * kLanes - pixels * filters);
    const __m512i size =
        _mm512_and_si512(_mm512_maskz_loadu_epi16(mask, values + at), _mm512_set1_epi16(0x7fff));
    _mm512_storeu_si512(&bits[place], _mm512_max_epu16(size, _mm512_loadu_si512(&bits[place])));
    place = place + 2 * kLanes == period ? 0 : place + 2 * kLanes;
  }
  for (int64_t k = period - 1; k >= filters; --k)
    bits[k - filters] = std::max(bits[k - filters], bits[k]);
  for (int64_t k = 0; k < filters; ++k) largest[k] = widen(Bfloat16{bits[k]});
}

}  // namespace

NoisyGradient::NoisyGradient(const ConvShape& shape, std::span<const Bfloat16> gradient,
                             Key images_key)
    : values(gradient), key(images_key), largest(shape.batch * shape.filters) {
  for (int64_t image = 0; image < shape.batch; ++image) {
    find_largest(&values[image * shape.output_pixels() * shape.filters], shape.output_pixels(),
                 shape.filters, &largest[image * shape.filters]);
  }
}

template <class Stored>
void dense_weight_gradient(const ConvShape& shape, const ScaledInput<Stored>& input,
                           std::span<const Bfloat16> output_gradient, std::span<float> gradient) {
  InBfloat16<Stored> operands{input, output_gradient};
  WeightGradient(shape, operands, gradient).run();
}

template void dense_weight_gradient(const ConvShape&, const ScaledInput<std::uint8_t>&,
                                    std::span<const Bfloat16>, std::span<float>);
template void dense_weight_gradient(const ConvShape&, const ScaledInput<Bfloat16>&,
                                    std::span<const Bfloat16>, std::span<float>);

void dense_weight_gradient(const ConvShape& shape, const ScaledInput<std::uint8_t>& input,
                           const NoisyGradient& output_gradient, std::span<float> gradient) {
  InInt8 operands(shape, input, output_gradient);
  WeightGradient(shape, operands, gradient).run();
}

}  // namespace bitflock::kernels
