#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>

#include "bitflock/device/gpu.h"
#include "bitflock/kernels/instruction_set.h"

namespace bitflock {

/// What the backward pass of an integer convolution multiplies. A device that lacks a format takes
/// the next wider one that it has.
enum class Gradients : std::uint8_t { float32, bfloat16, int8 };

/// How a model with a fixed batch size takes a slice of any size.
struct Batching {
  std::int64_t baked = 0;   // the size in the file; 0 if it is dynamic
  bool all_at_once = true;  // else in pieces of that size
};

/// How graphs are run, as opposed to what they compute.
struct Runtime {
  c10::Device device = c10::kCPU;
  bool integer = true;  // else the float simulation
  kernels::Cpu cpu;     // what the kernels may use
  Gradients gradients = Gradients::float32;
  /// Of float convolutions and the activations between them. Weights and sums stay float32.
  c10::ScalarType precision = c10::kFloat;
  Batching batching;

  [[nodiscard]] bool has_bfloat16() const {
    return device.is_cpu() ? cpu.bfloat16 : this_gpu()->traits().has_bfloat16;
  }
  [[nodiscard]] bool has_int8_gradients() const { return device.is_cpu() && cpu.vnni && !cpu.amx; }
  /// As the setting spells it.
  [[nodiscard]] const char* fastest_gradients() const {
    if (has_int8_gradients()) return "int8";
    return has_bfloat16() ? "bfloat16" : "float32";
  }

  /// Of the gradients between integer steps.
  [[nodiscard]] c10::ScalarType gradient_type() const {
    return gradients == Gradients::float32 ? c10::kFloat : c10::kBFloat16;
  }
};

}  // namespace bitflock
