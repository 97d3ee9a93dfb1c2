#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace bitflock::kernels {

inline constexpr std::int64_t kCacheLine = 64;

struct FreeAligned {
  void operator()(void* memory) const { ::operator delete(memory, std::align_val_t{kCacheLine}); }
};

template <class T>
using Buffer = std::unique_ptr<T[], FreeAligned>;  // NOLINT(modernize-avoid-c-arrays)

/// Uninitialized, and aligned to a cache line.
template <class T>
Buffer<T> allocate(std::int64_t count) {
  const std::size_t bytes = static_cast<std::size_t>(count) * sizeof(T);
  return Buffer<T>(static_cast<T*>(::operator new(bytes, std::align_val_t{kCacheLine})));
}

constexpr std::int64_t divide_up(std::int64_t total, std::int64_t part) {
  return (total + part - 1) / part;
}

/// The size of the fewest equal parts of `total` that are at most `limit`, and at least 1.
constexpr std::int64_t even_part(std::int64_t total, std::int64_t limit) {
  return total < 1 ? 1 : divide_up(total, divide_up(total, limit < 1 ? 1 : limit));
}

}  // namespace bitflock::kernels
