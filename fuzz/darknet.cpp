// A cfg, its class names and its weights.

#include "bitflock/zoo/darknet.h"

#include "bitflock/exec/tensor_ceiling.h"
#include "fuzz/harness.h"

void bitflock::fuzz::parse(std::string_view input) {
  const std::vector<std::string_view> parts = parts_of(input, 3);
  written("net.names", parts[1]);
  fs::remove("net.weights");
  if (!parts[2].empty()) written("net.weights", parts[2]);
  // A sound cfg may ask for 2 GB of random weights, which would only waste the fuzzer's time.
  const TensorCeiling ceiling(1);
  try {
    read_darknet(written("net.cfg", parts[0]));
  } catch (const TensorCeiling::Passed&) {  // NOLINT(bugprone-empty-catch)
  }
}
