#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>

namespace bitflock {

/// Who computes an integer convolution. Both give the same sums.
enum class ConvEngine : std::uint8_t { portable, onednn };

/// How a model with a fixed batch size takes a slice of any size.
struct Batching {
  std::int64_t baked = 0;   // the size in the file; 0 if it is dynamic
  bool all_at_once = true;  // else in pieces of that size
};

/// How graphs are run, as opposed to what they compute.
struct Runtime {
  c10::Device device = c10::kCPU;
  bool integer = true;  // else the float simulation
  ConvEngine engine = ConvEngine::portable;
  c10::ScalarType gradient_type = c10::kFloat;
  Batching batching;
};

/// oneDNN where its int8 convolution passes a test against known sums, which takes VNNI.
ConvEngine fastest_conv_engine();

/// Whether this CPU has bfloat16 instructions and oneDNN uses them. Emulated, they are very slow.
bool computes_in_bfloat16();

}  // namespace bitflock
