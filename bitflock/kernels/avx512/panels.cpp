// Packs weights, once a step.

#include <cstring>
#include <type_traits>

#include "bitflock/kernels/avx512/lanes.h"
#include "bitflock/kernels/dense_conv.h"

namespace bitflock::kernels {
namespace {

using namespace avx512;

constexpr int64_t kWordBytes = 4;

Panels empty_panels(int64_t results, int64_t runs, int64_t run_bytes) {
  Panels panels{divide_up(results, kLanes), runs, divide_up(run_bytes, kWordBytes)};
  panels.values = allocate<std::byte>(panels.vectors * panels.vector_bytes());
  return panels;
}

std::byte* run_of(const Panels& panels, int64_t vector, int64_t run) {
  return &panels.values[vector * panels.vector_bytes() + run * panels.words * kCacheLine];
}

BITFLOCK_AVX512 void add_up_runs(Panels& panels) {
  panels.sums = allocate<std::int32_t>(panels.vectors * panels.runs * kLanes);
  for (int64_t i = 0; i < panels.vectors * panels.runs; ++i) {
    const std::byte* run = run_of(panels, i / panels.runs, i % panels.runs);
    __m512i sum = _mm512_setzero_si512();
    for (int64_t word = 0; word < panels.words; ++word) {
      sum =
          _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(1), _mm512_load_si512(run + word * kCacheLine));
    }
    _mm512_store_si512(&panels.sums[i * kLanes], sum);
  }
}

// Four rounds of merging row i with row i + 8, lane by lane.
BITFLOCK_AVX512 inline void transpose(__m512i (&rows)[kLanes]) {
  const __m512i lower = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i upper = _mm512_add_epi32(lower, _mm512_set1_epi32(8));
  for (int round = 0; round < 4; ++round) {
    __m512i merged[kLanes];
    for (int i = 0; i < kLanes / 2; ++i) {
      merged[2 * i] = _mm512_permutex2var_epi32(rows[i], lower, rows[i + kLanes / 2]);
      merged[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], upper, rows[i + kLanes / 2]);
    }
    for (int i = 0; i < kLanes; ++i) rows[i] = merged[i];
  }
}

// One run of up to 16 filters, which lie `filter_bytes` apart.
BITFLOCK_AVX512 void pack_run(const std::byte* from, int64_t filters, int64_t filter_bytes,
                              int64_t run_bytes, std::byte* to) {
  for (int64_t at = 0; at < run_bytes; at += kCacheLine) {
    const int64_t bytes = std::min(kCacheLine, run_bytes - at);
    const __mmask64 mask = ~0ULL >> (kCacheLine - bytes);
    __m512i rows[kLanes];
    for (int64_t k = 0; k < kLanes; ++k) {
      rows[k] = k < filters ? _mm512_maskz_loadu_epi8(mask, from + k * filter_bytes + at)
                            : _mm512_setzero_si512();
    }
    transpose(rows);
    for (int64_t word = 0; word < divide_up(bytes, kWordBytes); ++word, to += kCacheLine)
      _mm512_store_si512(to, rows[word]);
  }
}

// A word holds the weights of `Parts` filters. `bits(index, filter, mask)` gives those of 16
// channels.
template <int Parts, class Bits>
BITFLOCK_AVX512 Panels pack_by_channel(const ConvShape& shape, Bits bits) {
  Panels panels = empty_panels(shape.channels, shape.taps(), shape.filters * kWordBytes / Parts);
  // A few words at a time, so that both the reads and the writes run along memory.
  constexpr int64_t kWordsAtOnce = 4;
  const int64_t window = shape.taps() * shape.channels;
  for (int64_t first = 0; first < panels.words; first += kWordsAtOnce) {
    for (int64_t i = 0; i < shape.taps() * panels.vectors; ++i) {
      const int64_t tap = i / panels.vectors;
      const int64_t channel = i % panels.vectors * kLanes;
      const Mask mask = first_lanes(shape.channels - channel);
      std::byte* run = run_of(panels, channel / kLanes, tap);
      for (int64_t word = first; word < std::min(panels.words, first + kWordsAtOnce); ++word) {
        const auto part = [&](int index) BITFLOCK_AVX512 {
          const int64_t filter = word * Parts + index;
          if (filter >= shape.filters) return _mm512_setzero_si512();
          return bits(filter * window + tap * shape.channels + channel, filter, mask);
        };
        _mm512_store_si512(run + word * kCacheLine, joined<Parts>(part));
      }
    }
  }
  return panels;
}

}  // namespace

template <class Weight>
Panels forward_panels(const ConvShape& shape, std::span<const Weight> weights) {
  constexpr int64_t kSize = sizeof(Weight);
  // Where the taps of a row adjoin they are one run, so that three channels waste no lanes.
  const int64_t taps_per_run = shape.columns.dilation == 1 ? shape.columns.kernel : 1;
  const int64_t run_bytes = taps_per_run * shape.channels * kSize;
  Panels panels = empty_panels(shape.filters, shape.taps() / taps_per_run, run_bytes);
  panels.taps_per_run = taps_per_run;
  const int64_t filter_bytes = panels.runs * run_bytes;
  for (int64_t first = 0; first < shape.filters; first += kLanes) {
    for (int64_t run = 0; run < panels.runs; ++run) {
      pack_run(&std::as_bytes(weights)[first * filter_bytes + run * run_bytes],
               shape.filters - first, filter_bytes, run_bytes, run_of(panels, first / kLanes, run));
    }
  }
  if constexpr (std::is_integral_v<Weight>) add_up_runs(panels);
  return panels;
}

template Panels forward_panels(const ConvShape&, std::span<const std::int8_t>);
template Panels forward_panels(const ConvShape&, std::span<const Bfloat16>);
template Panels forward_panels(const ConvShape&, std::span<const float>);

Panels backward_panels(const ConvShape& shape, std::span<const Bfloat16> weights) {
  return pack_by_channel<2>(shape, [&](int64_t index, int64_t, Mask mask)
                                       BITFLOCK_AVX512 { return widened(&weights[index], mask); });
}

Panels backward_panels(const ConvShape& shape, std::span<const std::int8_t> codes,
                       std::span<const float> scales) {
  return pack_by_channel<2>(shape, [&](int64_t index, int64_t filter, Mask mask) BITFLOCK_AVX512 {
    return bfloat16_bits(_mm512_cvtepi32_ps(widened(&codes[index], mask)) * scales[filter]);
  });
}

Panels backward_panels(const ConvShape& shape, std::span<const std::int8_t> codes) {
  Panels panels = pack_by_channel<4>(shape, [&](int64_t index, int64_t, Mask mask) BITFLOCK_AVX512 {
    return widened(&codes[index], mask);
  });
  add_up_runs(panels);
  return panels;
}

}  // namespace bitflock::kernels
