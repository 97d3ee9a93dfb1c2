#include "bitflock/kernels/rows.h"

#include "bitflock/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bitflock/kernels/rows.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "bitflock/kernels/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitflock::kernels::HWY_NAMESPACE {
namespace {

using std::int64_t;

// Calls body(tag, index in the rows, index in the block). Rows that adjoin are taken as one.
template <class Body>
HWY_INLINE void for_row_lanes(const Rows& rows, int64_t first, int64_t count, int64_t block_step,
                              Body body) {
  const int64_t step = rows.step;
  const bool adjoin = step == rows.channels && block_step == rows.channels;
  const int64_t length = adjoin ? count * rows.channels : rows.channels;
  for (int64_t row = 0; row < (adjoin ? 1 : count); ++row) {
    for_lanes(length, [=](auto d, int64_t i)
                          HWY_ATTR { body(d, (first + row) * step + i, row * block_step + i); });
  }
}

void read_lanes(const Rows& rows, int64_t first, int64_t count, float* to, int64_t to_step) {
  const auto read = [&]<class Stored>(const Stored* from) HWY_ATTR {
    const float zero_point = rows.zero_point;
    const float scale = rows.scale;
    for_row_lanes(rows, first, count, to_step, [=](auto d, int64_t at, int64_t i) HWY_ATTR {
      hwy::Prefetch(from + at + kValuesAhead);
      auto values = load(d, from + at);
      if constexpr (sizeof(Stored) == 1)
        values = (values - hn::Set(d, zero_point)) * hn::Set(d, scale);
      store(values, d, to + i);
    });
  };
  if (rows.format == Rows::Format::float32) read(static_cast<const float*>(rows.data));
  if (rows.format == Rows::Format::bfloat16) read(static_cast<const Bfloat16*>(rows.data));
  if (rows.format == Rows::Format::bytes) read(static_cast<const std::uint8_t*>(rows.data));
}

void write_lanes(std::span<const float> block, const Rows& rows, int64_t first) {
  const auto write = [&]<class Stored>(Stored* to) HWY_ATTR {
    const float zero_point = rows.zero_point;
    const float factor = 1 / rows.scale;
    const auto body = [=, from = block.data()](auto d, int64_t at, int64_t i) HWY_ATTR {
      hwy::Prefetch(to + at + kValuesAhead);
      auto values = load(d, from + i);
      if constexpr (sizeof(Stored) == 1)
        values = hn::MulAdd(values, hn::Set(d, factor), hn::Set(d, zero_point));
      store(values, d, to + at);
    };
    for_row_lanes(rows, first, std::ssize(block) / rows.channels, rows.channels, body);
  };
  if (rows.format == Rows::Format::float32) write(static_cast<float*>(rows.data));
  if (rows.format == Rows::Format::bfloat16) write(static_cast<Bfloat16*>(rows.data));
  if (rows.format == Rows::Format::bytes) write(static_cast<std::uint8_t*>(rows.data));
}

void add_to_lanes(std::span<float> values, const float* terms) {
  for_lanes(std::ssize(values), [=, to = values.data()](auto d, int64_t i) HWY_ATTR {
    store(load(d, to + i) + load(d, terms + i), d, to + i);
  });
}

void multiply_by_lanes(std::span<float> values, const float* factors) {
  for_lanes(std::ssize(values), [=, to = values.data()](auto d, int64_t i) HWY_ATTR {
    store(load(d, to + i) * load(d, factors + i), d, to + i);
  });
}

void add_then_multiply_lanes(std::span<float> values, const float* terms, const float* factors) {
  for_lanes(std::ssize(values), [=, to = values.data()](auto d, int64_t i) HWY_ATTR {
    store((load(d, to + i) + load(d, terms + i)) * load(d, factors + i), d, to + i);
  });
}

void add_products_lanes(std::span<float> values, const float* left, const float* right) {
  for_lanes(std::ssize(values), [=, to = values.data()](auto d, int64_t i) HWY_ATTR {
    store(hn::MulAdd(load(d, left + i), load(d, right + i), load(d, to + i)), d, to + i);
  });
}

// On x86, a byte shuffle looks among 16 entries, and gives zero where the index has its top bit
// set.
void look_up_lanes(const ByteTable& table, std::span<const std::uint8_t> codes,
                   std::uint8_t* results) {
  const hn::ScalableTag<std::uint8_t> d;
  constexpr bool kShuffles = HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128;
  HWY_ALIGN const ByteTable aligned = table;
  std::size_t i = 0;
  for (; kShuffles && i + hn::Lanes(d) <= codes.size(); i += hn::Lanes(d)) {
    auto indices = hn::LoadU(d, &codes[i]);
    auto found = hn::Zero(d);
#pragma GCC unroll 16
    for (std::size_t first = 0; first < aligned.size(); first += 16) {
      found = hn::Or(found, hn::TableLookupBytesOr0(hn::LoadDup128(d, &aligned[first]),
                                                    hn::SaturatedAdd(indices, hn::Set(d, 0x70))));
      indices = indices - hn::Set(d, 16);
    }
    hn::StoreU(found, d, results + i);
  }
  for (; i < codes.size(); ++i) results[i] = table[codes[i]];
}

}  // namespace
}  // namespace bitflock::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitflock::kernels {

HWY_EXPORT(read_lanes);
HWY_EXPORT(write_lanes);
HWY_EXPORT(add_to_lanes);
HWY_EXPORT(multiply_by_lanes);
HWY_EXPORT(add_then_multiply_lanes);
HWY_EXPORT(add_products_lanes);
HWY_EXPORT(look_up_lanes);

void read_rows(const Rows& rows, std::int64_t first, std::int64_t count, float* to,
               std::int64_t to_step) {
  HWY_DYNAMIC_DISPATCH(read_lanes)(rows, first, count, to, to_step);
}

void write_rows(std::span<const float> values, const Rows& rows, std::int64_t first) {
  HWY_DYNAMIC_DISPATCH(write_lanes)(values, rows, first);
}

void add_to(std::span<float> values, const float* terms) {
  HWY_DYNAMIC_DISPATCH(add_to_lanes)(values, terms);
}

void multiply_by(std::span<float> values, const float* factors) {
  HWY_DYNAMIC_DISPATCH(multiply_by_lanes)(values, factors);
}

void add_then_multiply(std::span<float> values, const float* terms, const float* factors) {
  HWY_DYNAMIC_DISPATCH(add_then_multiply_lanes)(values, terms, factors);
}

void add_products(std::span<float> values, const float* left, const float* right) {
  HWY_DYNAMIC_DISPATCH(add_products_lanes)(values, left, right);
}

void look_up(const ByteTable& table, std::span<const std::uint8_t> codes, std::uint8_t* results) {
  HWY_DYNAMIC_DISPATCH(look_up_lanes)(table, codes, results);
}

}  // namespace bitflock::kernels
#endif
