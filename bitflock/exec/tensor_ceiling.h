#pragma once

#include <cstddef>
#include <stdexcept>

namespace bitflock {

/// While one lives, its thread cannot make a larger tensor on the CPU, by whatever operator.
class TensorCeiling {
 public:
  /// Thrown before any memory is taken.
  struct Passed : std::length_error {
    using std::length_error::length_error;
  };

  explicit TensorCeiling(std::size_t mebibytes);
  TensorCeiling(const TensorCeiling&) = delete;
  TensorCeiling& operator=(const TensorCeiling&) = delete;
  ~TensorCeiling();

 private:
  std::size_t outer_;
};

}  // namespace bitflock
