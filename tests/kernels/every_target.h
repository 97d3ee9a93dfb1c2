#pragma once

// Needs no LibTorch, so that the kernels' tests can be built for another architecture too.

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <vector>

#include "bitflock/base/random.h"
#include "bitflock/kernels/targets.h"

#include <hwy/targets.h>

namespace bitflock::kernels {

/// Runs `test` once with each instruction set that this CPU has.
template <class Test>
void on_every_target(Test test) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

inline std::vector<float> normals(std::size_t count, Random& random, double deviation = 1) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.normal() * deviation);
  return values;
}

template <class Byte>
std::vector<Byte> bytes(std::size_t count, Random& random) {
  std::vector<Byte> values(count);
  for (Byte& value : values)
    value = static_cast<Byte>(std::numeric_limits<Byte>::min() + random.below(256));
  return values;
}

}  // namespace bitflock::kernels
