// Between stored numbers and vectors of floats. Highway includes this once for each target.

#if defined(BITFLOCK_KERNELS_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITFLOCK_KERNELS_CONVERT_INL_H
#undef BITFLOCK_KERNELS_CONVERT_INL_H
#else
#define BITFLOCK_KERNELS_CONVERT_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "bitflock/kernels/quantize.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// What is prefetched, since the passes between two blocks would otherwise leave the memory idle.
inline constexpr std::int64_t kValuesAhead = 2048;

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const float* from) {
  return hn::LoadU(d, from);
}

template <class D, class Byte>
HWY_INLINE hn::Vec<D> load(D d, const Byte* from) {
  const auto bytes = hn::LoadU(hn::Rebind<Byte, D>(), from);
  return hn::ConvertTo(d, hn::PromoteTo(hn::Rebind<std::int32_t, D>(), bytes));
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const Bfloat16* from) {
  const auto bits = hn::LoadU(hn::Rebind<std::uint16_t, D>(), &from->bits);
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::Rebind<std::uint32_t, D>(), bits)));
}

template <class D>
HWY_INLINE void store(hn::Vec<D> values, D d, float* to) {
  hn::StoreU(values, d, to);
}

/// The values must fit.
template <class D, class Byte>
HWY_INLINE void store(hn::Vec<D> values, D /*d*/, Byte* to) {
  const hn::Rebind<std::uint8_t, D> bytes;
  const auto words = hn::BitCast(hn::Rebind<std::uint32_t, D>(), hn::NearestInt(values));
  hn::StoreU(hn::TruncateTo(bytes, words), bytes, reinterpret_cast<std::uint8_t*>(to));
}

// Highway's own conversion truncates.
template <class D>
HWY_INLINE void store(hn::Vec<D> values, D /*d*/, Bfloat16* to) {
  const hn::Rebind<std::uint32_t, D> words;
  const hn::Rebind<std::uint16_t, D> halves;
  const auto bits = hn::BitCast(words, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto rounded = hn::ShiftRight<16>(bits + hn::Set(words, 0x7fff) + odd);
  hn::StoreU(hn::TruncateTo(halves, rounded), halves, &to->bits);
}

/// As `encode` does.
template <class D>
HWY_INLINE void store_encoded(hn::Vec<D> steps, D d, CodeRange range, CodeOutput out,
                              std::size_t at) {
  const auto low = hn::Set(d, range.low);
  const auto high = hn::Set(d, range.high);
  const auto rounded = hn::Round(hn::IfThenElse(steps > low, hn::Min(steps, high), low));
  store(rounded + hn::Set(d, range.offset), d, &out.codes[at]);
  if (out.traces.empty()) return;
  const auto trace = hn::IfThenElse(steps > low, (rounded - steps) * hn::Set(d, kTraceUnits),
                                    hn::Set(d, -kTraceClipped));
  store(hn::IfThenElse(steps > high, hn::Set(d, kTraceClipped), trace), d, &out.traces[at]);
}

/// Calls body(tag, index) for vectors that cover so many elements, each once.
template <class Body>
HWY_INLINE void for_lanes(std::int64_t count, Body body) {
  std::int64_t i = 0;
  const auto with = [&](auto d) HWY_ATTR {
    const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
    for (; i + lanes <= count; i += lanes) body(d, i);
  };
  with(hn::ScalableTag<float>());
  with(hn::CappedTag<float, 4>());
  with(hn::CappedTag<float, 1>());
}

/// Calls body(tag) with the widest vectors that so many channels fill.
template <class Body>
HWY_INLINE void with_vectors_for(std::int64_t channels, Body body) {
  const hn::ScalableTag<float> widest;
  if (channels >= static_cast<std::int64_t>(hn::Lanes(widest))) {
    body(widest);
  } else if (channels >= 4) {
    body(hn::CappedTag<float, 4>());
  } else {
    body(hn::CappedTag<float, 1>());
  }
}

/// Calls body(first channel) for vectors that cover all channels. The last may overlap another.
template <class D, class Body>
HWY_INLINE void for_vectors(D d, std::int64_t channels, Body body) {
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
  for (std::int64_t c = 0; c < channels; c += lanes) body(std::min(c, channels - lanes));
}

}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
