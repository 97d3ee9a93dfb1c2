#pragma once

#include "bitflock/base/random.h"
#include "bitflock/fleet/fleet.h"

namespace bitflock {

/// Blocks to cluster. Those at one place read the same inputs, and so share the matrix G by which
/// a codeword c costs them their weight times (v - c)' G (v - c).
struct Blocks {
  at::Tensor values;   // [places, blocks at each, length]
  at::Tensor metrics;  // [places, length, length], positive definite
  at::Tensor weights;  // [places, blocks at each], positive
};

struct KMeansOptions {
  std::int64_t count;
  std::int64_t iterations;
  bool annealed;
  Key key;
};

struct Clusters {
  at::Tensor codewords;  // as 16-bit floats hold them
  at::Tensor indices;    // [places, blocks at each]
};

/// On the CPUs of all workers. Throws Stopped if a signal asks for that.
Clusters k_means(const Blocks& blocks, const KMeansOptions& options, Fleet& fleet);

}  // namespace bitflock
