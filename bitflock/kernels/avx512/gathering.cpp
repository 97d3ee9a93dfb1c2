// The forward pass and the input's gradient: a tile's rows are pixels, and its lanes channels.

#include <functional>
#include <numeric>
#include <type_traits>

#include "bitflock/kernels/avx512/lanes.h"
#include "bitflock/kernels/avx512/tile.h"
#include "bitflock/kernels/dense_conv.h"
#include "bitflock/kernels/gather.h"

namespace bitflock::kernels {
namespace {

using namespace avx512;

// Both fit a core's second-level cache beside a tile's weights.
constexpr int64_t kPaddedBytes = 256 << 10;
constexpr int64_t kBlockBytes = 192 << 10;
// Each pass over the weights may have to fetch them from memory, so it must be long.
constexpr int64_t kPixelsPerPass = 384;

struct Source {
  const void* pixels;  // or else `write` makes them
  int64_t pixel_bytes;
  int fill = 0;  // what stands for zero in bytes
  /// Writes the source's images from `first` on into the padded room.
  std::function<void(int64_t first, int64_t images, std::byte* room)> write;
};

// Where results will go, so that their lines can be fetched while they are computed.
struct Destination {
  const void* values = nullptr;
  int64_t value_bytes = 0;
};

// Sums that are ready to leave a tile: those of `count` pixels for one vector of channels.
struct Finished {
  const std::int32_t (*sums)[kLanes];
  const Gather::Place* places;
  int64_t count;
  int64_t first_pixel;  // from which the places count
  int64_t channel;
  Mask mask;
  __m512i zero_sums;                     // what the source's `fill` has added to integers
  std::span<const Gather::Place> block;  // that the places are a part of
};

class Gathering {
 public:
  Gathering(const ConvShape& shape, Gather gather, const Panels& panels, Words words,
            int64_t result_channels, std::vector<Destination> destinations = {})
      : images_(shape.batch),
        gather_(std::move(gather)),
        panels_(panels),
        words_(words),
        channels_(result_channels),
        destinations_(std::move(destinations)) {}

  [[nodiscard]] const Gather& gather() const { return gather_; }

  // A block of pixels is finished in all its channels before the next one begins.
  [[nodiscard]] int64_t most_in_block(int64_t pixel_bytes) const {
    return std::max(kPixelsPerPass * 3 / 2, kBlockBytes / (pixel_bytes + 2 * channels_));
  }

  template <class Finish>
  void run(const Source& source, Finish finish) const {
    const int64_t at_once = even_part(
        images_, std::max(kPaddedBytes / (gather_.padded_pixels() * source.pixel_bytes),
                          divide_up(kPixelsPerPass,
                                    std::min(gather_.result_pixels(), gather_.source_pixels()))));
    const std::vector<Gather::Phase> phases = gather_.phases(at_once);
    std::vector<std::vector<Term>> terms;
    for (const Gather::Phase& phase : phases) terms.push_back(terms_of(phase, source.pixel_bytes));
    // A last word that is not full would be read from beyond the source.
    const bool in_place = source.pixels != nullptr && source.pixel_bytes % 4 == 0 &&
                          gather_.padded_pixels() == gather_.source_pixels();
    const Buffer<std::byte> room =
        in_place ? nullptr : gather_.padded_room(at_once, source.pixel_bytes, source.fill);
    for (int64_t first = 0; first < images_; first += at_once) {
      const int64_t images = std::min(at_once, images_ - first);
      const std::byte* pixels = room.get();
      if (source.write) {
        source.write(first, images, room.get());
      } else {
        const std::byte* own = static_cast<const std::byte*>(source.pixels) +
                               first * gather_.source_pixels() * source.pixel_bytes;
        if (in_place) pixels = own;
        if (!in_place) gather_.pad(own, images, source.pixel_bytes, room.get());
      }
      for (std::size_t i = 0; i < phases.size(); ++i) {
        const std::span places(phases[i].places.data(), phases[i].places.size() / at_once * images);
        run_phase({phases[i], terms[i], source, pixels, first * gather_.result_pixels()}, places,
                  finish);
      }
    }
  }

 private:
  struct Pass {
    const Gather::Phase& phase;
    std::span<const Term> terms;
    const Source& source;
    const std::byte* pixels;
    int64_t first_pixel;
  };

  [[nodiscard]] std::vector<Term> terms_of(const Gather::Phase& phase, int64_t pixel_bytes) const {
    std::vector<Term> terms;
    terms.reserve(phase.taps.size() * panels_.words / panels_.taps_per_run);
    for (const Gather::Tap& tap : phase.taps) {
      if (tap.index % panels_.taps_per_run != 0) continue;
      const int64_t run = tap.index / panels_.taps_per_run;
      for (int64_t word = 0; word < panels_.words; ++word) {
        terms.push_back(
            {tap.offset * pixel_bytes + 4 * word, (run * panels_.words + word) * kCacheLine});
      }
    }
    return terms;
  }

  [[nodiscard]] BITFLOCK_AVX512 __m512i zero_sums(const Pass& pass, int64_t vector) const {
    __m512i sum = _mm512_setzero_si512();
    if (pass.source.fill == 0) return sum;
    for (const Gather::Tap& tap : pass.phase.taps) {
      if (tap.index % panels_.taps_per_run != 0) continue;
      const int64_t run = vector * panels_.runs + tap.index / panels_.taps_per_run;
      sum = _mm512_add_epi32(sum, _mm512_load_si512(&panels_.sums[run * kLanes]));
    }
    return _mm512_mullo_epi32(sum, _mm512_set1_epi32(pass.source.fill));
  }

  template <class Finish>
  void run_phase(const Pass& pass, std::span<const Gather::Place> places, Finish& finish) const {
    const int64_t total = std::ssize(places);
    const int64_t most = most_in_block(pass.source.pixel_bytes);
    const int64_t block = divide_up(even_part(total, most), kTileRows) * kTileRows;
    for (int64_t first = 0; first < total; first += block) {
      for (int64_t vector = 0; vector < panels_.vectors;) {
        vector += run_vectors(pass, places.subspan(first, std::min(block, total - first)), vector,
                              finish);
      }
    }
  }

  void prefetch_results(const Pass& pass, std::span<const Gather::Place> places, int64_t channel,
                        int64_t vectors) const {
    for (const auto [values, size] : destinations_) {
      for (const Gather::Place place : places) {
        const std::byte* first = static_cast<const std::byte*>(values) +
                                 ((pass.first_pixel + place.result) * channels_ + channel) * size;
        __builtin_prefetch(first, 1);
        __builtin_prefetch(first + vectors * kLanes * size - 1, 1);
      }
    }
  }

  // Returns how many it took.
  template <class Finish>
  BITFLOCK_AVX512 int64_t run_vectors(const Pass& pass, std::span<const Gather::Place> places,
                                      int64_t first_vector, Finish& finish) const {
    Tile tile;
    tile.vectors = vectors_for_tile(panels_.vectors - first_vector);
    Finished done[kTileVectors];
    for (int64_t v = 0; v < tile.vectors; ++v) {
      const int64_t vector = first_vector + v;
      tile.right[v] = &panels_.values[vector * panels_.vector_bytes()];
      done[v] = {.sums = tile.sums[v],
                 .first_pixel = pass.first_pixel,
                 .channel = vector * kLanes,
                 .mask = first_lanes(channels_ - vector * kLanes),
                 .zero_sums = zero_sums(pass, vector),
                 .block = places};
    }
    const int64_t pixel_bytes = pass.source.pixel_bytes;
    for (int64_t first = 0; first < std::ssize(places); first += kTileRows) {
      const int64_t count = std::min(kTileRows, std::ssize(places) - first);
      for (int64_t r = 0; r < kTileRows; ++r)
        tile.left[r] = pass.pixels + places[first + std::min(r, count - 1)].source * pixel_bytes;
      prefetch_results(pass, places.subspan(first, count), done[0].channel, tile.vectors);
      multiply(words_, pass.terms, tile);
      for (int64_t v = 0; v < tile.vectors; ++v) {
        done[v].places = &places[first];
        done[v].count = count;
        finish(done[v]);
      }
    }
    return tile.vectors;
  }

  int64_t images_;
  Gather gather_;
  const Panels& panels_;
  Words words_;
  int64_t channels_;
  std::vector<Destination> destinations_;
};

BITFLOCK_AVX512 inline __m512 integer_sums(const Finished& done, int64_t row) {
  return _mm512_cvtepi32_ps(_mm512_sub_epi32(_mm512_load_si512(done.sums[row]), done.zero_sums));
}

// The same steps as `encode` takes.
BITFLOCK_AVX512 inline void encode_sums(const Finished done, const Requantization& how,
                                        CodeOutput out) {
  const int64_t channels = std::ssize(how.bias);
  const __m512 bias = load(&how.bias[done.channel], done.mask);
  const __m512 multiplier = load(&how.multiplier[done.channel], done.mask);
  const __m512 low = _mm512_set1_ps(how.range.low);
  const __m512 high = _mm512_set1_ps(how.range.high);
  const __m512 offset = _mm512_set1_ps(how.range.offset);
  for (int64_t row = 0; row < done.count; ++row) {
    const int64_t at = (done.first_pixel + done.places[row].result) * channels + done.channel;
    const __m512 steps = (integer_sums(done, row) + bias) * multiplier;
    const Mask above_low = _mm512_cmp_ps_mask(steps, low, _CMP_GT_OQ);
    const __m512 rounded = _mm512_roundscale_ps(_mm512_mask_min_ps(low, above_low, steps, high),
                                                _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    store_bytes(_mm512_cvtps_epi32(rounded + offset), &out.codes[at], done.mask);
    if (out.traces.empty()) continue;
    const __m512 trace = _mm512_mask_mul_ps(_mm512_set1_ps(-kTraceClipped), above_low,
                                            rounded - steps, _mm512_set1_ps(kTraceUnits));
    const Mask above_high = _mm512_cmp_ps_mask(steps, high, _CMP_GT_OQ);
    store_bytes(
        _mm512_cvtps_epi32(_mm512_mask_mov_ps(trace, above_high, _mm512_set1_ps(kTraceClipped))),
        &out.traces[at], done.mask);
  }
}

// Stores `value(row)` for each finished pixel.
template <class Real, class Value>
BITFLOCK_AVX512 inline void store_rows(const Finished done, int64_t channels, Real* out,
                                       Value value) {
  for (int64_t row = 0; row < done.count; ++row) {
    store(value(row), out + (done.first_pixel + done.places[row].result) * channels + done.channel,
          done.mask);
  }
}

// Collects the sums of each block of a forward pass, whose results adjoin.
void sink_blocks(const ConvShape& shape, const Panels& weights, Words words, const Source& source,
                 const Sink& sink) {
  const int64_t filters = shape.filters;
  const Gathering gathering(shape, Gather::forward(shape), weights, words, filters);
  const Buffer<float> room =
      allocate<float>(filters * std::min(gathering.most_in_block(source.pixel_bytes) + kTileRows,
                                         shape.batch * shape.output_pixels()));
  gathering.run(source, [&](const Finished& done) BITFLOCK_AVX512 {
    const Finished own = done;
    const int64_t first = own.places - own.block.data();
    float* to = &room[first * filters + own.channel];
    for (int64_t row = 0; row < own.count; ++row, to += filters)
      store(words == Words::unsigned_left ? integer_sums(own, row) : _mm512_load_ps(own.sums[row]),
            to, own.mask);
    if (first + own.count == std::ssize(own.block) && own.channel + kLanes >= filters)
      sink(own.first_pixel + own.block[0].result,
           std::span(room.get(), own.block.size() * filters));
  });
}

// One image's gradient as unsigned bytes, into the padded room. Returns the size of a step.
BITFLOCK_AVX512 float round_image(const ConvShape& shape, const NoisyGradient& gradient,
                                  std::span<const float> scales, int64_t image,
                                  const std::function<std::byte*(int64_t)>& row_in_room) {
  const int64_t filters = shape.filters;
  float largest = 0;
  for (int64_t k = 0; k < filters; ++k) {
    const float own = gradient.largest[image * filters + k] * scales[k];
    if (own > largest || std::isnan(own)) largest = own;
  }
  const float steps = steps_per_unit(largest);
  // Repeated until they fill whole vectors, so that a row is one run of values.
  const int64_t period = std::lcm(filters, kLanes);
  const Buffer<float> repeated = allocate<float>(period);
  float* const factors = repeated.get();
  for (int64_t k = 0; k < period; ++k)
    factors[k] = k < filters ? scales[k] * steps : factors[k - filters];
  Dither dither(gradient.key.with(image).with(0));
  const int64_t length = shape.columns.output * filters;
  const Bfloat16* from = &gradient.values[image * shape.output_pixels() * filters];
  for (int64_t row = 0; row < shape.rows.output; ++row, from += length) {
    std::byte* const to = row_in_room(row);
    const auto round_at = [&](int64_t at, int64_t k, Mask mask) BITFLOCK_AVX512 {
      const __m512i rounded = dither.round(load(from + at, mask) * _mm512_load_ps(factors + k));
      store_bytes(_mm512_add_epi32(rounded, _mm512_set1_epi32(128)), to + at, mask);
    };
    int64_t at = 0;
    int64_t k = 0;
    for (; at + kLanes <= length; at += kLanes, k = k + kLanes == period ? 0 : k + kLanes) {
      __builtin_prefetch(from + at + kFetchedAhead);
      round_at(at, k, first_lanes(kLanes));
    }
    if (at < length) round_at(at, k, first_lanes(length - at));
  }
  return largest / Dither::kMostSteps;
}

}  // namespace

void dense_conv(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                const Panels& weights, const Requantization& how, CodeOutput out) {
  std::vector<Destination> destinations = {{out.codes.data(), 1}};
  if (!out.traces.empty()) destinations.push_back({out.traces.data(), 1});
  Gathering(shape, Gather::forward(shape), weights, Words::unsigned_left, shape.filters,
            destinations)
      .run({codes.data(), shape.channels, zero_point},
           [&](const Finished& done) BITFLOCK_AVX512 { encode_sums(done, how, out); });
}

void dense_conv(const ConvShape& shape, std::span<const std::uint8_t> codes, int zero_point,
                const Panels& weights, const Sink& sink) {
  sink_blocks(shape, weights, Words::unsigned_left, {codes.data(), shape.channels, zero_point},
              sink);
}

template <class Real>
void dense_conv(const ConvShape& shape, std::span<const Real> input, const Panels& weights,
                const Sink& sink) {
  sink_blocks(shape, weights, std::is_same_v<Real, float> ? Words::float32 : Words::bfloat16,
              {input.data(), shape.channels * int64_t{sizeof(Real)}}, sink);
}

template void dense_conv(const ConvShape&, std::span<const Bfloat16>, const Panels&, const Sink&);
template void dense_conv(const ConvShape&, std::span<const float>, const Panels&, const Sink&);

void dense_input_gradient(const ConvShape& shape, std::span<const Bfloat16> output_gradient,
                          const Panels& weights, std::span<Bfloat16> gradient) {
  const auto finish = [&](const Finished& done) BITFLOCK_AVX512 {
    store_rows(done, shape.channels, gradient.data(),
               [&](int64_t row) BITFLOCK_AVX512 { return _mm512_load_ps(done.sums[row]); });
  };
  Gathering(shape, Gather::backward(shape), weights, Words::bfloat16, shape.channels,
            {{gradient.data(), 2}})
      .run({output_gradient.data(), shape.filters * int64_t{sizeof(Bfloat16)}}, finish);
}

void dense_input_gradient(const ConvShape& shape, const NoisyGradient& output_gradient,
                          const Panels& codes, std::span<const float> scales,
                          std::span<Bfloat16> gradient) {
  const Gathering gathering(shape, Gather::backward(shape), codes, Words::unsigned_left,
                            shape.channels, {{gradient.data(), 2}});
  std::vector<float> step_sizes(shape.batch);
  const auto write = [&](int64_t first, int64_t images, std::byte* room) {
    for (int64_t i = 0; i < images; ++i) {
      step_sizes[first + i] =
          round_image(shape, output_gradient, scales, first + i, [&](int64_t row) {
            return room + gathering.gather().padded_row(i, row) * shape.filters;
          });
    }
  };
  const int64_t pixels = shape.input_pixels();
  const auto finish = [&](const Finished& done) BITFLOCK_AVX512 {
    int64_t image = (done.first_pixel + done.places[0].result) / pixels;
    store_rows(done, shape.channels, gradient.data(), [&](int64_t row) BITFLOCK_AVX512 {
      if (done.first_pixel + done.places[row].result >= (image + 1) * pixels) ++image;
      return integer_sums(done, row) * step_sizes[image];
    });
  };
  gathering.run({nullptr, shape.filters, 128, write}, finish);
}

}  // namespace bitflock::kernels
