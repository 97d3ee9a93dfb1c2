#pragma once

// How a GPU's threads share a tensor, and read it several elements at a time.

#include <array>
#include <cstdint>

#include "bitflock/kernels/buffer.h"
#include "bitflock/kernels/element.h"

namespace bitflock::kernels::gpu {

inline constexpr int kWidePack = 8;
/// What the first element of every tensor must be aligned to.
inline constexpr std::size_t kAlignment = 16;

template <class T, int N>
struct alignas(sizeof(T) * N < kAlignment ? sizeof(T) * N : kAlignment) Pack {
  std::array<T, N> at;
};

template <int N, class T>
BITFLOCK_ANYWHERE Pack<T, N> load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
BITFLOCK_ANYWHERE void store(const Pack<T, N>& values, T* to) {
  *reinterpret_cast<Pack<T, N>*>(to) = values;
}

/// Values in float32 or bfloat16.
struct Reals {
  void* data;
  bool halves;

  template <int N>
  [[nodiscard]] BITFLOCK_ANYWHERE Pack<float, N> read(std::int64_t index) const {
    if (!halves) return load<N>(static_cast<const float*>(data) + index);
    const Pack<Bfloat16, N> stored = load<N>(static_cast<const Bfloat16*>(data) + index);
    Pack<float, N> values;
    for (int i = 0; i < N; ++i) values.at[i] = widen(stored.at[i]);
    return values;
  }

  template <int N>
  BITFLOCK_ANYWHERE void write(std::int64_t index, const Pack<float, N>& values) const {
    if (halves) {
      Pack<Bfloat16, N> stored;
      for (int i = 0; i < N; ++i) narrow(values.at[i], stored.at[i]);
      store(stored, static_cast<Bfloat16*>(data) + index);
    } else {
      store(values, static_cast<float*>(data) + index);
    }
  }
};

/// Thread t takes packs t, t + threads, and so on, and those all hold the same channels. The count
/// of threads follows from the tensor alone, so no order of additions depends on the GPU.
struct Grid {
  std::int64_t count;
  std::int64_t channels;
  std::int64_t width;  // of a pack
  std::int64_t threads;

  /// `channels` are innermost, and 0 if they do not matter.
  static Grid over(std::int64_t count, std::int64_t channels = 0) {
    constexpr std::int64_t kLeastPacksEach = 4;
    constexpr std::int64_t kMostThreads = 1 << 18;  // about what a large GPU holds at once
    const std::int64_t width = count % kWidePack == 0 && channels % kWidePack == 0 ? kWidePack : 1;
    const std::int64_t row = std::max(channels, width) / width;
    const std::int64_t wanted = std::min(divide_up(count, width * kLeastPacksEach), kMostThreads);
    return {count, row * width, width, divide_up(wanted, row) * row};
  }

  [[nodiscard]] BITFLOCK_ANYWHERE std::int64_t stride() const { return threads * width; }
};

}  // namespace bitflock::kernels::gpu
