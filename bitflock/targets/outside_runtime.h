#pragma once

// Lets the process that started this one run a model in its place, so that `bitflock.verify` scores
// a file in ONNX Runtime with our readers and metrics. This is internal, and may change together
// with python/bitflock/_runtime.py.
//
// kVariable holds the numbers of two inherited pipes: "REQUESTS REPLIES". Each message is its
// length in 64 bits, then its bytes. A request is JSON with the names of the "inputs" and
// "outputs", then an .npy file for each input. The reply is an .npy file for each output.

#include "bitflock/train/model.h"

namespace bitflock {

class OutsideRuntime {
 public:
  static constexpr const char* kVariable = "BITFLOCK_OUTSIDE_RUNTIME";
  static bool is_offered();

  OutsideRuntime();

  /// Threads may call these at once.
  [[nodiscard]] Tensors run(const Feeds& feeds, const Names& wanted) const;
  /// For a slice of any size. A runtime holds a file to the batch size that it declares.
  [[nodiscard]] Tensors run_slice(const Model& model, const Tensors& inputs,
                                  const Names& wanted) const;

 private:
  void send(const std::string& message) const;
  [[nodiscard]] std::string receive(std::uint64_t size) const;
  [[nodiscard]] at::Tensor receive_tensor() const;

  int requests_ = -1;
  int replies_ = -1;
  mutable std::mutex in_use_;
};

}  // namespace bitflock
